import json
import shlex
import shutil

import pytest
from msgspec import structs

from harness.plan.api import groups_for, predict
from harness.plan.costs.calibration import Correction
from harness.plan.from_spec.questions import load_of
from harness.plan.pools import with_costs
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.harness.mlperf.command import splitserve
from tests.harness.workload.servers import Server, listening

MACHINE = ("--model", "llama2-70b", "--device", "h200")
PLAN = ("plan", *MACHINE, "--min-duration-s", 20)


def test_metrics_give_a_plan_whose_command_deploys_it_after_they_are_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = Server()
    for time_s in (0, 60):
        server.serve(120, 1000, 50, cached=500).dump(tmp_path / "dumps", time_s)
    flags = ("--workload", "dumps", "--current", "3P+1D", "--layout", "4A")
    outcome = splitserve(*PLAN, *flags, "--json")
    found = outcome.document
    shutil.rmtree("dumps")
    assert (found["traffic"]["qps"], found["spec"]["backend"]) == (2, "vllm")
    assert found["layouts"][0]["cache_hit_rate"] == pytest.approx(0.5, abs=0.03)
    today, best = found["current"]["sides"]
    assert best["tokens_per_s"] == found["layouts"][0]["tokens_per_s"]
    assert found["current"]["gain"] == best["tokens_per_s"] / today["tokens_per_s"] - 1
    assert "Change to 4A" in found["verdict"] and today["at_observed_rate"]["valid"]
    assert "is predicted to hold the measured 2 queries/s" in found["verdict"]

    [command] = found["current"]["commands"]
    (tmp_path / "results.json").write_text(outcome.out)
    stored = ("deploy", "--from", "results.json", "--target", "compose", "--out", "stored")
    for words in (shlex.split(command)[1:], stored):
        assert (deployed := splitserve(*words)).code == 0, deployed.err
    written, kept = (
        json.loads((tmp_path / f / "deployment.json").read_text()) for f in ("deployment", "stored")
    )
    assert written["groups"] == kept["groups"]


def test_other_commands_store_the_histograms_of_all_the_dumps_given(tmp_path):
    server = Server().serve(9, 7, 7)
    first, last = (server.serve(60, 500, 50).dump(tmp_path, time_s) for time_s in (0, 60))
    flags = ("--model", "llama2-70b", "--offer", "h200:2", "--layout", "1A", "--qps", 1, "--json")
    dumps = ("--workload", first, "--workload", last)
    outcome = splitserve("size", *flags, *dumps, "--min-duration-s", 20)
    assert "The rate was 1 queries/s" in outcome.err and "twice" not in outcome.err
    stored = outcome.document["offers"][0]["plan"]["spec"]["workload"]
    assert stored == "histogram:prompt=500 (201-500:100%),answer=50 (21-50:100%)"


def test_todays_layout_gives_the_devices_and_is_kept_unless_the_gain_is_clear():
    kept = splitserve(*PLAN, "--workload", "500:50", "--current", "1A")
    assert "1 x h200" in kept.out and "Keep today's 1A" in kept.out and "resplit" not in kept.out
    more = splitserve(*PLAN, "--workload", "500:50", "--current", "1A", "--layout", "2A")
    assert "Change to 2A" in more.out and "splitserve resplit --layout 2A" in more.out
    assert splitserve(*PLAN, "--current", "3D").code == 2


def slow_run(**keys):
    """What a client sees of a machine whose every step takes 1.4 times as long."""
    qps = keys.pop("qps", 0)
    spec = Spec(model="llama2-70b", device="h200", backend="vllm", workload="500:50", **keys)
    workload, slower = load_workload(spec), Correction(step_factor=1.4, work_factor=1.4)
    groups = with_costs(groups_for(spec, parse_layout("1A"), workload), slower.apply)
    if qps:
        return predict(structs.replace(spec, min_queries=600), groups, workload, qps)
    load = load_of(spec, workload)
    return load.point(load.run(groups, spec.concurrency))


def of_vllm(point, **changes):
    return {
        "model_id": "served-alias",
        "request_rate": "inf" if point.concurrency else point.qps,
        "max_concurrency": point.concurrency,
        "completed": 600,
        "failed": 0,
        "total_input_tokens": 600 * 500,
        "total_output_tokens": 600 * 50,
        "request_throughput": point.qps,
        **{
            f"{kind}_{name}_ms": getattr(point, f"{name}_{kind}_ms")
            for kind in ("mean", "median")
            for name in ("ttft", "tpot")
        },
    } | changes


def of_aiperf(point):
    phases = [{"name": "warmup", "type": "concurrency", "concurrency": 1}]
    phases += [{"name": "profiling", "type": "concurrency", "concurrency": point.concurrency}]
    return {
        "request_throughput": {"unit": "requests/sec", "avg": point.qps},
        "request_count": {"unit": "requests", "avg": 200.0},
        "input_sequence_length": {"unit": "tokens", "avg": 500.0},
        "output_sequence_length": {"unit": "tokens", "avg": 50.0},
        "time_to_first_token": {"unit": "ms", "avg": 1, "p50": point.ttft_median_ms},
        "inter_token_latency": {"unit": "ms", "avg": 1, "p50": point.tpot_median_ms},
        "input_config": {"models": {"items": [{"name": "served-alias"}]}, "phases": phases},
    }


@pytest.mark.parametrize("source", ["metrics", "vllm", "aiperf"])
def test_other_tools_measurements_calibrate(source, tmp_path):
    paths, light, closed = [tmp_path], slow_run(qps=4), slow_run(concurrency=16)
    if source == "metrics":
        server, times = Server(), {"ttft_s": light.ttft_mean_ms, "tpot_s": light.tpot_mean_ms}
        times = {key: time_ms / 1000 for key, time_ms in times.items()}
        paths = [server.serve(240, 500, 50, **times).dump(tmp_path, time_s) for time_s in (0, 60)]
    elif source == "vllm":
        paths = [tmp_path / "appended.json"]
        paths[0].write_text("\n".join(json.dumps(of_vllm(each)) for each in (light, closed)))
    else:
        (tmp_path / "profile_export_aiperf.json").write_text(
            json.dumps(of_aiperf(closed), indent=2)
        )
    flags = (*MACHINE, "--backend", "vllm", "--layout", "1A", "--out", tmp_path / "out.json")
    outcome = splitserve("calibrate", *paths, *flags, "--json")
    assert outcome.code == 0, outcome.err
    correction = outcome.document["correction"]
    assert [correction["step_factor"], correction["work_factor"]] == pytest.approx(
        [1.4] * 2, rel=0.08
    )


def test_measurements_that_say_too_little_are_refused(tmp_path):
    def refusal(source):
        outcome = splitserve("calibrate", source, *MACHINE, "--layout", "1A", "--out", tmp_path)
        assert outcome.code == 2
        return outcome.err

    assert "dumps from two times" in refusal(Server().serve(99, 500, 50).dump(tmp_path, 0))
    with listening(lambda request: (404, "")) as url:
        assert f"{url}/metrics: it answers with status 404" in refusal(f"{url}/metrics")
    point, file = slow_run(concurrency=2), tmp_path / "run.json"
    for changes, words in [
        ({"failed": 99}, "99 of its requests failed"),
        ({"ramp_up_strategy": "linear"}, "ramped up"),
        ({"completed": 0}, "$.completed"),
    ]:
        file.write_text(json.dumps(of_vllm(point, **changes)))
        assert words in refusal(file)
