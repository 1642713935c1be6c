"""Sessions as a load, on a pool that holds only a few contexts."""

import pytest

from tests.harness.mlperf.command import splitserve
from tests.harness.plan.plans import only, planned

CHAT = "chat:system=100,document=2500,user=40,answer=20,turns=20,pause=20-40"
QUESTION = "--model llama2-70b --ttft-ms 400 --tpot-ms 100 --percentile 90 --max-seq-len 4096"
SMALL = f"{QUESTION} --device h200 --layout 2A --kv-blocks 2000 --workload {CHAT}"


def test_eviction_limits_the_sessions_and_the_points_show_the_cliff():
    row = only(SMALL)
    kv_tokens = 2 * 2000 * row["groups"][0]["engine"]["block_size"]
    assert 0.6 < row["sessions"] / (kv_tokens / 3200) < 1.1
    assert row["qps"] == pytest.approx(row["sessions"] / 30.5, rel=0.05)
    assert row["sessions_low"] <= row["sessions"] <= row["sessions_high"]
    assert "eviction" in row["limited_by"]
    first, *_, last = row["points"]
    assert first["cache_hit_rate"] > 0.9 and last["cache_hit_rate"] < 0.3 and not last["valid"]
    assert f"{row['sessions']} sessions" in planned(SMALL)["verdict"]
    assert "Host memory is worth having" in planned(SMALL)["verdict"]


def test_host_memory_holds_sessions_that_the_gpus_cannot():
    count = 2 * only(SMALL)["sessions"]
    without, tiered = (
        only(f"{SMALL} --sessions {count} {more}") for more in ("", "--host-cache-gb 100")
    )
    assert not without["valid"] and "eviction" in without["limited_by"]
    assert tiered["valid"] and tiered["sessions"] == count
    assert 0.5 < tiered["host_hit_rate"] < tiered["cache_hit_rate"]


def test_a_rate_is_as_many_sessions_as_send_it_however_many_the_log_has():
    row = only(f"{SMALL},users=3 --qps 0.5")
    assert row["sessions"] == pytest.approx(15, abs=1) and row["valid"]


@pytest.mark.parametrize(("load", "num_sessions"), [("--sessions 200", 200), ("--qps 6", 180)])
def test_a_fleet_has_replicas_for_the_sessions(load, num_sessions):
    flags = SMALL.replace("--device h200", "--offer h200:3")
    sizing = splitserve("size", *f"{flags} {load} --json".split()).document
    assert "do not compare" in sizing["verdict"] and "saves nothing" not in sizing["verdict"]
    [offer] = sizing["offers"]
    each = offer["sessions"] / offer["replicas"]
    assert each == pytest.approx(only(SMALL)["sessions_low"], abs=2)
    assert num_sessions <= offer["sessions"] < num_sessions + 1.2 * each


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--workload 100:10 --sessions 5", "has none"),
        (f"--workload {CHAT} --sessions 5 --qps 1", "give one"),
        (f"--workload {CHAT} --sessions 1000000", "at most 100,000"),
    ],
)
def test_sessions_that_cannot_be_planned_are_refused(flags, words):
    outcome = splitserve("plan", *f"{QUESTION} --device h200 {flags}".split())
    assert outcome.code and words in outcome.err
