import json

import numpy as np
import pytest

from harness.autoscale import traffic as traffics
from harness.autoscale.attainment import attainment, stretches_of
from harness.autoscale.fixed_fleet import smallest_fixed
from harness.autoscale.rates_file import has_rates, read_rates
from harness.autoscale.replay import replay
from harness.autoscale.sample import Mix, Sample, mix_of, stretched
from harness.autoscale.settings import Counts
from harness.cli.main import main
from harness.plan.costs.reuse import Reuse
from harness.workload.load import load_workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

SIZE = [
    "size",
    "--model",
    "llama3.1-8b",
    "--offer",
    "h100:2:4",
    "--layout",
    "1A",
    "--ttft-ms",
    "500",
    "--start-s",
    "20",
]


def traffic_of(capacity, *rows, seed=0):
    rates, settings = traffics.Rates(*np.array(rows, float).T), capacity.settings
    return traffics.at_rates(rates, capacity.workload, settings.tick_s, settings.max_seq_len, seed)


def share_on(capacity, traffic, counts, most_requests=np.inf):
    stretches = stretches_of(capacity, traffic)
    fleets = np.tile(counts, (len(stretches.firsts), 1))
    return attainment(capacity, traffic, stretches, fleets, most_requests)


def test_what_comes_later_changes_no_earlier_decision(capacity):
    past = (0, 5), (600, 50), (900, 10)
    calm, wild = (
        replay(capacity, traffic_of(capacity, *past, (901, qps), (end_s, qps))).schedule
        for qps, end_s in ((1, 1200), (70, 1500))
    )
    earlier = [step for step in calm if step.start_s <= 900]
    assert len(earlier) > 2 and earlier == [step for step in wild if step.start_s <= 900]
    assert wild[-1].devices > calm[-1].devices


@pytest.mark.parametrize("qps", [2, 27, 29, 31, 58, 62])
def test_an_hour_of_steady_load_brings_at_most_two_changes(capacity, qps):
    assert (
        len(replay(capacity, traffic_of(capacity, (0, qps), (3600, qps), seed=qps)).schedule) <= 3
    )


def test_a_worker_is_paid_for_before_it_serves(capacity):
    followed = replay(capacity, traffic_of(capacity, (0, 5), (100, 5), (101, 50), (400, 50)))
    asked_s = followed.schedule[1].start_s
    ready_s = capacity.settings.tick_s * np.argmax(followed.ready.sum(axis=1) > 1)
    assert 100 < asked_s == ready_s - 40


def test_sampled_stretches_give_the_share_of_a_full_simulation(capacity):
    traffic = traffic_of(capacity, (0, 5), (900, 10), (1200, 50), (1500, 10), (2400, 5))
    full = share_on(capacity, traffic, Counts(0, 1))
    assert 0.6 < full < 0.95
    assert share_on(capacity, traffic, Counts(0, 1), 15_000) == pytest.approx(full, abs=0.02)
    fixed = smallest_fixed(capacity, traffic)
    assert sum(fixed.counts) == 2 and fixed.attainment == share_on(capacity, traffic, fixed.counts)


def test_a_sample_keeps_its_hits_when_it_is_stretched(capacity):
    chat = load_workload(Spec(model="llama3.1-8b", workload="chat"))
    sample, groups = Sample.of(chat).workload(), capacity.settings.groups
    longer = stretched(sample, Mix(*(2 * each for each in mix_of(sample))), 100_000)
    requests = (Reuse(each, 0).request(groups, np.inf) for each in (chat, sample, longer))
    whole, *others = (each.cached / each.whole_prompt for each in requests)
    assert whole > 0.5 and others == pytest.approx([whole] * 2, abs=0.1)


def test_size_previews_rates_with_idle_time_and_draws_them(tmp_path, capsys):
    path, out = tmp_path / "rates.csv", tmp_path / "out"
    path.write_text(
        "start_s,requests_per_s,mean_prompt_tokens,mean_output_tokens\n"
        "0,0,2000,20\n300,0,0,0\n600,70,2000,20\n700,,,\n900,0,,\n1200,0,,\n"
    )
    assert main([*SIZE, "--rates", str(path), "--json", "--out", str(out)]) == 0
    [offer] = json.loads(capsys.readouterr().out)["offers"]
    starts_s, sizes = np.array([(s["start_s"], s["devices"]) for s in offer["schedule"]]).T
    assert offer["gpu_hours"] == pytest.approx(np.diff(starts_s, append=1200) @ sizes / 3600)
    assert offer["cost"] == 2 * offer["gpu_hours"] < 2 * offer["fixed_gpu_hours"]
    assert offer["attainment"] > 0.99 and sizes[0] == sizes[-1] == 1
    page = (out / "report.html").read_text()
    assert page.count("<polyline") >= 2 and "Load and fleet over time" in page
    assert main(["report", str(out)]) == 0 and (out / "report.html").read_text() == page
    deploy = ["deploy", "--from", str(out), "--autoscale", "--target", "kubernetes", "--out"]
    assert main([*deploy, str(tmp_path / "cluster")]) == 0
    assert "expects a worker to start in 20 s" in capsys.readouterr().err


def test_a_trace_is_followed_at_its_own_times(tmp_path, capsys):
    path = tmp_path / "trace.csv"
    times_s = [*np.arange(0, 200, 0.5), *np.arange(200, 300, 1 / 50)]
    rows = "".join(f"{time_s:.3f},2000,20\n" for time_s in times_s)
    path.write_text(f"timestamp,prompt_tokens,output_tokens\n{rows}")
    assert main([*SIZE, "--rates", str(path)]) == 0
    said = capsys.readouterr().out
    assert "0:00:00  1A" in said and "0:03:25" in said and "stretched" not in said


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "give a rate with --qps, or traffic over time"),
        ("--qps 5 --rates FILE", "not for --rates"),
        ("--qps 5", "--start-s is for autoscaling"),
        ("--rates FILE --min-devices 9", "from 1 to the 4"),
        ("--rates FILE --start-s nan", "from 0 to 3600"),
        ("--rates FILE --max-seq-len 100", "2,020 tokens on average"),
        ("--rates missing.csv", "No such file"),
    ],
)
def test_flags_that_cannot_be_previewed_are_refused(tmp_path, capsys, flags, words):
    (path := tmp_path / "rates.csv").write_text("t,qps,isl,osl\n0,1,2000,20\n60,1,2000,20")
    assert main([*SIZE, *flags.replace("FILE", str(path)).split()]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "start_s,requests_per_s\n0,1.5\n600,0\n1800,3\n",
        "\ufeffTraffic\r\n\r\nTime (s);Requests/s\r\n1800;3\r\n0;1,5\r\n600;0\r\n1200;\r\n",
        "timestamp,qps\n2026-01-31 23:50,1.5\n2026-02-01 00:00,0\n2026-02-01 00:20,3",
    ],
)
def test_rates_are_read_as_people_save_them(tmp_path, text):
    (path := tmp_path / "rates.csv").write_bytes(text.encode())
    rates = read_rates(path)
    assert has_rates(path) and rates.prompts is None
    assert (rates.times_s.tolist(), rates.qps.tolist()) == ([0, 600, 1800], [1.5, 0, 3])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("start_s,qps\n0,1\n0,2", "line 3.*as on another row"),
        ("start_s,qps\n0,1\n60,-2", "line 3.*not from 0"),
        ("start_s,qps\n0,1\n60,many", "line 3.*a number"),
        ("start_s,qps\n0,0\n60,0", "every rate is 0"),
        ("start_s,qps\n0,1", "two rows"),
        ("start_s;qps\n0;1\n3,600;2", "line 3.*thousands or decimals"),
        ("time (min),qps\n0,1\n60,1", "no column start_s"),
        ("start_s,qps,isl\n0,1,0\n60,1,5", "line 2.*not from 1"),
    ],
)
def test_doubtful_rates_are_refused(tmp_path, text, words):
    (path := tmp_path / "rates.csv").write_text(text)
    with pytest.raises(BadInput, match=words):
        read_rates(path)
