"""Plans of workloads that share prefixes."""

import csv
import json

import pytest

from harness.plan.api import groups_for, predict
from harness.plan.from_spec.questions import load_of
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.harness.mlperf.command import splitserve
from tests.harness.plan.plans import only, planned

SMALL = "--model llama3.1-8b --device h100 --min-queries 1000"
SYSTEM = f"{SMALL} --workload 4200:100 --shared-prefix 4096"
CHAT = "chat:system=512,document=1000-3000,users=64"


def prepared(layout, **keys):
    spec = Spec(model="llama3.1-8b", device="h100", **keys)
    load = load_of(spec, load_workload(spec))
    return load, groups_for(spec, parse_layout(layout), load.workload)


def trace_file(path, rows):
    """Each row is a time in ms, its prompt's blocks of 512 tokens, and its answer's length."""
    lines = (
        {"timestamp": ms, "input_length": 512 * len(ids), "output_length": size, "hash_ids": ids}
        for ms, ids, size in rows
    )
    path.write_text("\n".join(map(json.dumps, lines)))
    return str(path)


@pytest.mark.parametrize("load", ["", "--concurrency 300", "--scenario offline"])
def test_a_shared_prefix_is_computed_and_held_once(load):
    on, off = (only(f"{SYSTEM} --layout 1A {load} {flag}") for flag in ("", "--no-prefix-caching"))
    assert on["cache_hit_rate"] == pytest.approx(4096 / 4200, abs=0.005)
    assert off["cache_hit_rate"] is None and on["tokens_per_s"] > 3 * off["tokens_per_s"]
    engine = on["groups"][0]["engine"]
    assert engine["max_batch_size"] * 4200 > 2 * engine["num_blocks"] * engine["block_size"]
    assert on["share_of_limit"] < 1


def test_with_nothing_shared_the_cache_changes_nothing():
    flags = f"{SMALL} --workload 300:50 --layout 1P+1D"
    on, off = planned(flags), planned(f"{flags} --no-prefix-caching")
    assert on["verdict"] == off["verdict"] and on["layouts"][0]["cache_hit_rate"] == 0


def test_a_trace_replayed_in_a_loop_does_not_hit_its_earlier_pass(tmp_path):
    rows = [(1000 * row, [row // 2, 1000 + row], 20) for row in range(40)]
    load, groups = prepared("1A", workload=trace_file(tmp_path / "t.jsonl", rows), min_queries=400)
    point = predict(Spec(model="llama3.1-8b", min_queries=400), groups, load.workload, 1.0)
    assert point.num_queries >= 400 and point.cache_hit_rate == 0.25


@pytest.mark.parametrize(("layout", "kv_blocks"), [("2A", None), ("2A", 1500), ("1P+1D", None)])
def test_arithmetic_foresees_the_hits_of_a_simulated_run(layout, kv_blocks):
    load, groups = prepared(layout, workload=CHAT, kv_blocks=kv_blocks)
    hit_rate = load.run(groups, 5.0, length=4096).cache_hit_rate
    assert load.reuse.request(groups).cached / load.request.prompt == pytest.approx(
        hit_rate, abs=0.07
    )
    assert (hit_rate < 0.5) == bool(kv_blocks)


def test_a_stretch_of_a_trace_is_the_busiest_in_new_tokens_and_finds_its_caches_warm(tmp_path):
    def row_of(row):
        """Ten conversations go on throughout. Prompts are longest early, and newest late."""
        first, is_busy = 100 * (row % 10), 600 < row < 700
        new = [*range(9000 + 5 * row, 9005 + 5 * row)] * is_busy
        return 1000 * row, [*range(first, first + (30 if row < 300 else 20)), *new], 20 + is_busy

    trace = trace_file(tmp_path / "t.jsonl", map(row_of, range(1000)))
    load, groups = prepared("1A", workload=trace, ttft_ms=150)
    run = load.run(groups, 0.2, length=200)
    assert (run.queries.prompt_lens[run.queries.judged] == 25 * 512).sum() == 99
    assert run.valid and run.outcome.ttft_ms.max() > 150 > load.point(run).ttft_p99_ms
    assert run.cache_hit_rate == pytest.approx(175 * 20 / (175 * 20 + 99 * 5), abs=0.002)


def test_the_plan_and_its_report_say_when_the_cache_changes_the_best_layout(tmp_path):
    flags = f"{SYSTEM} --tpot-ms 15 --layout 3A --layout 2P+1D"
    off = planned(f"{flags} --no-prefix-caching")
    outcome = splitserve("plan", *flags.split(), "--json")
    on, other = outcome.document, outcome.document["without_cache"]
    assert (on["best"], off["best"], off["without_cache"]) == ("3A", "2P+1D", None)
    assert (other["best"], other["changes_best"]) == ("2P+1D", True)
    assert other["tokens_per_s"] == pytest.approx(off["layouts"][0]["tokens_per_s"], rel=0.1)
    assert "3A finds 97% of the prompt tokens" in on["verdict"]
    assert "The cache changes the best layout: without it 2P+1D" in on["verdict"]

    (tmp_path / "results.json").write_text(outcome.out)
    assert splitserve("report", tmp_path).code == 0
    page = (tmp_path / "report.html").read_text()
    assert "<b>97%</b> of prompt tokens" in page and "<b>2P+1D</b> would be best" in page
    with (tmp_path / "layouts.csv").open() as file:
        assert float(next(csv.DictReader(file))["cache_hit_rate"]) > 0.96


@pytest.mark.parametrize(("concurrency", "is_told"), [(8, False), (200, True)])
def test_the_plan_says_when_too_few_conversations_are_open_for_its_load(concurrency, is_told):
    notes = planned(f"{SMALL} --workload {CHAT} --layout 1A --concurrency {concurrency}")["notes"]
    assert any("before the last answer has ended" in note for note in notes) == is_told


def test_a_fleet_is_smaller_for_its_hits():
    flags = f"{SYSTEM} --qps 200 --offer h100:2 --devices 2".replace("--device h100 ", "").split()
    on, off = (
        splitserve("size", *flags, flag, "--json").document["offers"][0]
        for flag in ("--prefix-caching", "--no-prefix-caching")
    )
    assert 3 * on["devices"] <= off["devices"] and on["plan"]["spec"]["prefix_caching"]


def test_sglangs_decode_workers_are_planned_without_a_cache():
    _, groups = prepared("1P+1D", workload=CHAT, backend="sglang")
    assert [group.engine.prefix_caching for group in groups] == [True, False]
