import gzip
import os
import re

import numpy as np
import pytest

from harness.workload.load import load_workload
from harness.workload.metrics import traffic as module
from harness.workload.metrics.traffic import traffic_of
from splitserve.config.spec import Spec
from splitserve.errors import BadInput, RunFailed
from tests.harness.workload.servers import Server, listening

STARTED_S = 1_799_999_000


def seen(source, **keys):
    return traffic_of(Spec(workload=str(source), **keys))


def figures(traffic):
    return traffic.qps, traffic.mean_prompt_tokens, traffic.mean_output_tokens


def loaded(source, **keys):
    return load_workload(Spec(model="llama3.1-8b", workload=str(source), **keys))


@pytest.mark.parametrize("kind", ["vLLM", "SGLang", "Dynamo"])
def test_two_dumps_give_what_happened_between_them(kind, tmp_path):
    server = Server(kind).serve(50, 90, 900, ttft_s=9)
    server.dump(tmp_path, 0)
    server.serve(90, 1000, 100, cached=500).serve(30, 3000, 300).dump(tmp_path, 60)
    traffic = seen(tmp_path)
    assert (traffic.server, *figures(traffic)) == (kind, 2, 1500, 150)
    assert traffic.cache_hit_rate == 0.25
    assert (traffic.ttft_mean_ms, traffic.tpot_mean_ms) == pytest.approx((100, 10))
    workload = loaded(tmp_path)
    assert workload.prompt_lens.mean() == pytest.approx(1500, rel=0.01)
    assert workload.output_lens.mean() == pytest.approx(150, rel=0.01)
    assert (workload.prompt_lens > 1800).mean() == 0.25
    assert workload.digest == loaded(traffic.workload).digest


def test_one_dump_gives_lengths_and_no_rate_however_it_was_saved(tmp_path):
    text = Server().serve(5, 1000, 200).text()
    forms = [text.encode(each) for each in ("utf-8", "utf-8-sig", "utf-16")]
    forms += [gzip.compress(text.encode()), text.replace("\n", "\r\n").encode()]
    for form in forms:
        (tmp_path / "metrics.txt").write_bytes(form)
        assert figures(seen(tmp_path / "metrics.txt")) == (None, 1000, 200)


def test_times_come_from_timestamps_then_names_then_modification_times(tmp_path):
    server = Server(started_s=STARTED_S).serve(1, 10, 10)
    texts = [server.text(), server.serve(60, 10, 10).text()]

    def rate(folder, names, texts):
        (folder := tmp_path / folder).mkdir()
        for index, (name, text) in enumerate(zip(names, texts, strict=True)):
            (folder / name).write_text(text)
            os.utime(folder / name, (0, 1_800_000_000 + 30 * index))
        return seen(",".join(str(folder / name) for name in reversed(names))).qps

    stamped = [re.sub(r"(?m)(?<=\d)$", f" {18 * 10**11 + 10_000 * i}", texts[i]) for i in (0, 1)]
    dated = ["2027-01-02T03:04:05.prom", "2027-01-02T03:04:25.prom"]
    assert rate("plain", ["b", "a"], texts) == 2
    assert rate("dated", dated, texts) == 3
    assert rate("stamped", dated, stamped) == 6
    assert rate("appended", ["all"], ["".join(stamped)]) == 6
    assert rate("appended without times", ["all"], ["".join(texts)]) is None


@pytest.mark.parametrize(
    ("starts", "count"), [((None, None), 5), ((STARTED_S, 1_800_000_070), 500)]
)
def test_an_interval_with_a_restart_is_left_out(starts, count, tmp_path):
    """With its start time, a restart shows even if the counters have passed their old values."""
    server = Server(started_s=starts[0]).serve(10, 100, 10)
    server.dump(tmp_path, 0)
    server.serve(60, 100, 10).dump(tmp_path, 60)
    server = Server(started_s=starts[1]).serve(count, 100, 10)
    server.dump(tmp_path, 120)
    server.serve(180, 100, 10).dump(tmp_path, 180)
    traffic = seen(tmp_path)
    assert (traffic.qps, traffic.peak_qps, traffic.num_requests) == (2, 3, 240)
    assert "began again in 1 of" in traffic.notes[-1]


@pytest.mark.parametrize("told_by", ["start", "folder", "label"])
def test_replicas_and_engines_add_up(told_by, tmp_path):
    shared = Server(labels=["engine"])
    servers = [
        shared if told_by == "label" else Server("vLLM", start, ["engine"])
        for start in ((STARTED_S, STARTED_S + 1) if told_by == "start" else (None, None))
    ]
    for time_s in (0, 60):
        for index, server in enumerate(servers):
            server.serve(60 * (1 + index), 100 + 300 * index, 10, index * (told_by == "label"))
        for index, server in enumerate(dict.fromkeys(servers)):
            folder = tmp_path / str(index) if told_by == "folder" else tmp_path
            server.dump(folder, time_s + 2 * index)
    assert figures(seen(tmp_path)) == (3, 300, 10)


@pytest.mark.parametrize(("kind", "labels"), [("vLLM", []), ("SGLang", ["engine_type"])])
def test_a_splits_requests_count_once_and_its_hits_are_prefills(kind, labels, tmp_path):
    prefill, decode = Server(kind, labels=labels), Server(kind, labels=labels)
    for time_s in (0, 60):
        prefill.serve(60, 800, 1, *["prefill"][: len(labels)], cached=200)
        decode.serve(60, 800, 50, *["decode"][: len(labels)], cached=800)
        prefill.dump(tmp_path, time_s, "p"), decode.dump(tmp_path, time_s, "d")
    traffic = seen(tmp_path)
    assert (*figures(traffic), traffic.cache_hit_rate) == (1, 800, 50, 0.25)
    assert traffic.ttft_mean_ms is None
    if labels:
        with pytest.raises(BadInput, match="prefill workers"):
            seen(prefill.dump(tmp_path, 0, "p"))


def test_our_rate_is_the_demand_with_what_was_refused_or_held_off(tmp_path):
    counts = {
        "request_prompt_tokens_count": 120,
        "request_prompt_tokens_sum": 12_000,
        "request_answer_tokens_count": 60,
        "request_answer_tokens_sum": 600,
        'refusals_total{reason="ttft"}': 60,
        'refusals_total{reason="held_off"}': 180,
    }
    for minutes in (1, 2):
        ours = "".join(f"splitserve_{name} {minutes * n}\n" for name, n in counts.items())
        dump = Server("Dynamo").serve(minutes, 7, 7).dump(tmp_path, 60 * minutes)
        dump.write_text(dump.read_text() + ours)
    traffic = seen(tmp_path)
    assert (traffic.server, traffic.completed_qps, *figures(traffic)) == (
        "splitserve",
        1,
        5,
        100,
        10,
    )


def test_health_checks_are_no_traffic_and_make_no_prefill_worker(tmp_path):
    server = Server(labels=["engine"]).serve(9, 1, 1, 0).serve(9, 1, 1, 1)
    traffic = seen(server.serve(4, 400, 40, 1, cached=200).dump(tmp_path, 0))
    assert (traffic.num_requests, *figures(traffic)) == (4, None, 400, 40)
    assert traffic.cache_hit_rate == pytest.approx(0.5, abs=0.01)


def test_one_of_several_models_must_be_named(tmp_path):
    server = Server().serve(3, 100, 10, model="/models/Big").serve(3, 900, 90, model="small")
    dump = server.dump(tmp_path, 0)
    with pytest.raises(BadInput, match=r"several models \(/models/Big, small\).*served-model-name"):
        seen(dump)
    assert seen(dump, served_model_name="small").mean_prompt_tokens == 900
    assert seen(dump, model="owner/big").mean_prompt_tokens == 100


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda text: text.replace('le="200.0",model_name="m"} 3.0', 'le="2', 1),
            r"line \d+ is no",
        ),
        (lambda text: text.replace("} 3.0", "} NaN", 1), r"line \d+ is no"),
        (lambda text: text.replace("} 3.0", "} 7.0", 1), "do not add up"),
        (lambda text: text.partition("# HELP vllm:request_gen")[0], "no finished request"),
        (lambda text: text.replace("vllm:", "other:"), "no requests' lengths"),
    ],
)
def test_a_damaged_dump_is_refused_with_its_cause(change, words, tmp_path):
    (tmp_path / "m.prom").write_text(change(Server().serve(3, 100, 10).text()))
    with pytest.raises(BadInput, match=words):
        loaded(tmp_path / "m.prom")


def test_a_url_is_watched_with_our_key_which_is_never_kept(monkeypatch):
    server, asked = Server().serve(100, 7, 7), []

    def answer(request):
        asked.append(request.path)
        if request.headers["Authorization"] != "Bearer our-secret":
            return 401, str(request.headers["Authorization"])
        return 200, server.serve(250, 640, 64).text()

    monkeypatch.setattr(module, "WATCH_STEP_S", 1.0)
    monkeypatch.setenv("OPENAI_API_KEY", "our-secret")  # which is for another server
    with listening(answer) as url:
        with pytest.raises(BadInput, match="401: set SPLITSERVE_API_KEY"):
            seen(f"{url}/metrics")
        monkeypatch.setenv("SPLITSERVE_API_KEY", "our-secret")
        traffic = seen(f"{url}/v1?token=secret")
        with pytest.raises(BadInput, match="takes no password") as refusal:
            seen(url.replace("//", "//me:secret@"))
    assert asked[1:] == ["/metrics?token=secret"] * 3  # 500 requests are enough
    assert figures(traffic) == (pytest.approx(500 / traffic.duration_s), 640, 64)
    assert "secret" not in f"{traffic} {refusal.value}"
    with pytest.raises(RunFailed, match="cannot reach"):
        seen(url)


@pytest.mark.parametrize("seed", range(12))
def test_drawn_lengths_keep_the_mean_and_the_buckets_of_any_traffic(seed, tmp_path):
    rng, server = np.random.default_rng(seed), Server(["vLLM", "SGLang", "Dynamo"][seed % 3])
    lens = np.clip(rng.lognormal(rng.uniform(4, 9), seed // 3 / 3, 200), 2, 60_000).astype(int)
    share = rng.uniform(0.05, 0.8)
    for length in lens:
        server.serve(1, length, 100, cached=share * length)
    workload = loaded(server.dump(tmp_path, 0))
    assert workload.prompt_lens.mean() == pytest.approx(lens.mean(), rel=0.02)
    assert 0.4 < np.median(workload.prompt_lens) / np.median(lens) < 2.5
    tree = workload.prefixes
    cached = np.where(tree.last_segments < 0, 0, tree.ends[tree.last_segments])
    assert (cached < workload.prompt_lens).all()
    assert cached.sum() / workload.prompt_lens.sum() == pytest.approx(share, abs=0.03)


def test_lengths_fit_the_context_and_a_cut_is_noted():
    name = "histogram:prompt=3000 (1-5000:100%),answer=900 (501-inf:100%)"
    workload = loaded(name, max_seq_len=4096)
    assert workload.longest_request <= 4096 and "mean answer is planned with" in workload.notes[0]
    with pytest.raises(BadInput, match="the mean request needs 3,000"):
        loaded(name, max_seq_len=2048)
    for wrong in ("histogram:", name.replace("1-5000", "9-2"), f"{name},cached=101%"):
        with pytest.raises(BadInput, match="write it like"):
            loaded(wrong)
