"""`splitserve plan`, as its users run it."""

import re
from typing import get_args

import msgspec
import pytest
from msgspec import structs

from harness.cli.tables import print_results
from harness.models import PRESETS
from harness.plan import progress
from harness.results import Results, read_results
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Device
from splitserve.files import write_json
from tests.harness.mlperf.command import splitserve
from tests.harness.plan.plans import (
    INTERACTIVE,
    QUICK,
    REFERENCE,
    changed,
    experts_folder,
    model_folder,
    only,
    planned,
    rows,
)


def test_a_setting_that_the_user_gives_is_not_tuned():
    row = only(f"{REFERENCE} --layout 2A --scenario interactive --max-num-tokens 2048 {QUICK}")
    assert row["groups"][0]["engine"]["max_num_tokens"] == 2048


def test_every_layout_is_ranked_and_keeps_its_bounds():
    plan = planned(f"{REFERENCE} --devices 8")
    found = plan["layouts"]
    assert (plan["format"], plan["basis"], plan["best"]) == (1, "predicted", found[0]["layout"])
    assert {"8A", "1Atp8", "1P+7D", "7P+1D", "2P+6A", "2P+3Dtp2"} <= {r["layout"] for r in found}
    valid = [row for row in found if row["valid"]]
    assert valid[1:] == sorted(valid[1:], key=lambda row: -row["tokens_per_s"])
    for row in valid:
        assert row["ttft_p99_ms"] <= 2000 and row["tpot_p99_ms"] <= 200
        assert 0 < row["share_of_limit"] < 1
        assert row["tokens_per_s_per_device"] == pytest.approx(row["tokens_per_s"] / 8)
    assert plan["published"]["source"].startswith("MLPerf Inference")


def test_each_split_names_the_pool_that_limits_it():
    found = rows(f"{REFERENCE} --devices 8")
    assert found["1P+7D"]["limited_by"].startswith("TTFT: prefill is 9")
    assert "to spare" in found["1P+7D"]["limited_by"]
    assert "prefill idles" in found["6P+2D"]["limited_by"]
    assert "batch of" in found["3P+5D"]["limited_by"]


def test_layouts_within_the_error_are_too_close_to_call_and_had_full_runs():
    plan = planned(f"{REFERENCE} --devices 8")
    best, *rest = plan["layouts"]
    for row in rest:
        assert row["too_close_to_call"] == (row["tokens_per_s"] >= 0.95 * best["tokens_per_s"])
    close = [row for row in rest if row["too_close_to_call"]]
    assert close and {row["num_queries"] for row in close} == {73_728}
    assert f"Too close to call against {close[0]['layout']}" in plan["verdict"]


def test_a_tight_tpot_favours_a_split():
    found = rows(INTERACTIVE)
    assert found["2P+6D"]["tokens_per_s"] > 1.3 * found["8A"]["tokens_per_s"]


def test_a_layout_that_the_search_tuned_is_the_same_when_it_is_named():
    searched = rows(f"{REFERENCE} --devices 8")
    assert searched["3P+5D"] | {"too_close_to_call": False} == only(f"{REFERENCE} --layout 3P+5D")


def test_the_table_marks_the_rows_that_were_not_tuned(capsys):
    plan = planned(f"{REFERENCE} --devices 8")
    found = {row["layout"]: row for row in plan["layouts"]}
    assert found["8A"]["tuned"] and found["7P+1D"]["tuned"] is False
    assert found["8A"]["groups"][-1]["admission"]["qps"] == found["8A"]["qps"]
    print_results(msgspec.convert(plan, Results), every_row=True)
    out = capsys.readouterr().out
    assert "\n7P+1D ? " in out and "\n8A ? " not in out and "? is not tuned" in out
    assert f"{found['8A']['tokens_per_s_low']:,.0f}-{found['8A']['tokens_per_s_high']:,.0f}" in out


def test_the_first_token_is_held_where_that_gains_unless_the_spec_decides():
    chosen = rows(INTERACTIVE)["2P+6D"]
    fixed = only(f"{REFERENCE} --scenario interactive --layout 2P+6D --no-hold-first-token")
    assert [group["holds_first_token"] for group in chosen["groups"]] == [False, True]
    assert not fixed["groups"][-1]["holds_first_token"]
    assert chosen["tokens_per_s"] > 1.05 * fixed["tokens_per_s"]


def test_the_reference_machine_streams_a_few_tokens_a_chunk_unless_told_otherwise():
    row = rows(f"{REFERENCE} --devices 8")["8A"]
    assert 100 < row["groups"][0]["engine"]["stream_interval"] * row["tpot_p99_ms"] <= 500
    given = only(f"{REFERENCE} --layout 2A {QUICK} --stream-interval 1")
    assert given["groups"][0]["engine"]["stream_interval"] == 1


def test_a_rate_far_above_capacity_shows_what_is_delivered():
    best, flooded = (only(f"{REFERENCE} --layout 2A{rate}") for rate in ("", " --qps 100000"))
    assert not flooded["valid"] and flooded["num_queries"] <= best["num_queries"]
    assert flooded["tokens_per_s"] == pytest.approx(best["tokens_per_s"], rel=0.1)


@pytest.mark.parametrize("lengths", ["1000:8000", "1:128000"])
def test_very_long_answers_are_planned(lengths):
    row = only(f"--model llama3.1-8b --device h200 --layout 1A --workload {lengths}")
    assert row["valid"] and 0.15 < row["share_of_limit"] < 1


def test_long_work_is_reported_on_stderr_only(monkeypatch):
    monkeypatch.setattr(progress, "INTERVAL_S", 0.001)
    outcome = splitserve("plan", *f"{REFERENCE} --layout 2A {QUICK} --json".split())
    assert outcome.document["best"] == "2A"
    assert re.search(r"^planning, \d+ s: .*2A", outcome.err, re.MULTILINE)


def test_only_layouts_that_the_engine_runs_are_searched():
    flags = f"--model llama2-70b --device h200 --devices 3 --workload 3000:50 {QUICK}"
    vllm, sglang = (rows(f"{flags} --backend {name}") for name in ("vllm", "sglang"))
    assert "1P+2A" in vllm and not any(parse_layout(name).is_hybrid for name in sglang)
    assert vllm["3A"]["groups"][0]["costs"] != sglang["3A"]["groups"][0]["costs"]
    assert sglang["3A"]["groups"][0]["engine"]["scheduling"]["prefill_first"]
    assert all(found["2P+1D"]["groups"][1]["holds_first_token"] for found in (vllm, sglang))


def test_experts_are_spread_and_sliced_in_one_search(tmp_path):
    flags = f"--model {experts_folder(tmp_path)} --device h200 --devices 2 --workload 500:50"
    found = rows(f"{flags} --kv-dtype fp8 {QUICK}")
    assert {"2A", "1Atp2", "1Atep2", "1Adep2", "1P+1D"} <= set(found)
    engine = found["1Adep2"]["groups"][0]["engine"]
    assert engine["kv_dtype"] == "fp8" and 0.5 < engine["weights_share"] + engine["kv_share"] < 1
    assert not any(engine[key] % 2 for key in ("max_batch_size", "max_num_tokens", "num_blocks"))


def test_a_looser_bound_is_never_predicted_to_be_slower():
    """Here a batch just past a tile of 256 fits the KV, and is slower than the tile alone."""
    flags = f"{REFERENCE} --workload 1000:500 --layout 4P+4D"
    tight, loose = (only(f"{flags} --tpot-ms {ms}") for ms in (100, 200))
    assert loose["tokens_per_s"] >= tight["tokens_per_s"]
    assert "prefill idles" in loose["limited_by"]


def test_the_best_rate_passes_and_a_little_more_fails():
    best = rows(f"{REFERENCE} --devices 8")["8A"]
    at, over = (only(f"{REFERENCE} --layout 8A --qps {best['qps'] * by}") for by in (1, 1.03))
    assert at["valid"] and at["tokens_per_s"] == pytest.approx(best["tokens_per_s"])
    assert not over["valid"] and "against" in over["limited_by"]


@pytest.mark.parametrize("device", [name for name in get_args(Device) if name != "cpu"])
def test_every_gpu_plans_both_presets_within_its_physical_limit(device):
    for model in PRESETS:
        layout = "1Atp4" if (model, device) == ("llama2-70b", "a100") else "1Atp2"
        plan = planned(f"--model {model} --device {device} --layout {layout} {QUICK}")
        assert 0.15 < plan["layouts"][0]["share_of_limit"] < 0.9
        is_unfitted = device in ("a100", "l40s")
        assert any("No published result" in note for note in plan["notes"]) == is_unfitted


@pytest.mark.parametrize(("devices", "workload"), [(1, "500:50"), (3, "500:50"), (72, "3000:8")])
def test_a_plan_uses_the_whole_machine_and_no_more(devices, workload):
    flags = f"--model llama2-70b --device h200 --devices {devices} --workload {workload} {QUICK}"
    sizes = [parse_layout(name).num_devices for name in rows(flags)]
    assert set(sizes) == {devices} and rows(flags)[f"{devices}A"]["valid"]
    assert (len(sizes) > 1) == (devices > 1)


def test_any_dense_config_is_planned_and_narrower_weights_are_faster(tmp_path):
    flags = f"--device h100 --layout 1A --workload 500:200 {QUICK}"
    wide = only(f"--model {model_folder(tmp_path)} {flags}")
    narrow = only(f"--model {tmp_path / 'config.json'} --weights fp8 {flags}")
    assert 1.2 < narrow["tokens_per_s"] / wide["tokens_per_s"] < 2.2


def test_a_slower_link_lengthens_the_hand_off():
    flags = f"--model llama2-70b --device h200 --layout 1P+1D --workload 3000:50 --qps 0.5 {QUICK}"
    nvlink, network = (only(f"{flags} --link {link}")["stages"] for link in ("nvlink", "network"))
    wire_ms = 3000 * 163_840 / 50e6
    assert wire_ms < network["handoff_ms"] - nvlink["handoff_ms"] < 2 * wire_ms


@pytest.mark.parametrize("bound", ["--tpot-ms 5", "--ttft-ms 10"])
def test_impossible_bounds_come_with_bounds_that_work(bound):
    plan = planned(f"{REFERENCE} --devices 2 --workload 200:20 {bound}")
    assert plan["best"] is None and plan["verdict"].startswith("No layout meets the bounds")
    advice = plan["notes"][0].removeprefix("The nearest that works is ").partition(",")[0]
    assert advice.split()[0] == bound.split()[0]
    flag, nearest_ms = advice.split()  # the other bound can be met, so it stays
    flags = f"{REFERENCE} --devices 2 --workload 200:20 {flag}"
    assert planned(f"{flags} {nearest_ms}")["best"]
    assert planned(f"{flags} {0.9 * float(nearest_ms)}")["best"] is None


def test_a_model_that_does_not_fit_comes_with_machines_that_hold_it():
    flags = f"--model llama2-70b --device h100 --devices 1 --weights bf16 {QUICK}"
    plan = planned(flags)
    assert plan["best"] is None and "does not fit one h100" in plan["verdict"]
    options = plan["notes"][0].removeprefix("The nearest that fits: ").rstrip(".").split("; or ")
    assert len(options) == 3
    assert "the smallest worker that holds it is 2 x h100, as in 1Atp2" in plan["verdict"]
    assert all(planned(changed(flags, option))["best"] for option in options)


def test_a_price_gives_the_cost_of_a_million_tokens():
    row = only(f"{REFERENCE} --layout 2A --price 1.8 {QUICK}")
    millions_an_hour = row["tokens_per_s"] * 3600 / 1e6
    assert row["cost_per_million_tokens"] == pytest.approx(2 * 1.8 / millions_an_hour)


def test_a_published_result_is_shown_only_for_mlperfs_own_question():
    assert planned(f"{REFERENCE} --layout 2A {QUICK}")["published"]
    assert planned(f"{REFERENCE} --layout 2A --tpot-ms 100 {QUICK}")["published"] is None


def test_one_token_answers_have_no_tpot():
    found = rows(f"--model llama2-70b --device h200 --devices 2 --workload 2000:1 {QUICK}")
    assert found["2A"]["tpot_p99_ms"] is None
    assert found["2A"]["qps"] > 1.8 * found["1P+1D"]["qps"] > 0


def test_the_table_says_that_it_is_predicted_and_names_the_default_workload():
    outcome = splitserve("plan", "--model", "llama2-70b", "--device", "h200", "--devices", 1)
    assert outcome.out.startswith("Predicted: llama2-70b on 1 x h200, openorca, Server")
    assert "1A is predicted to serve" in outcome.out


def test_a_plan_is_written_with_its_map_but_never_over_measurements(tmp_path):
    words = ["plan", *f"{REFERENCE} --devices 2 {QUICK}".split(), "--out", tmp_path]
    assert splitserve(*words).code == 0
    results = read_results(tmp_path)
    assert len(results.winner_map) == 12 and list(tmp_path.glob("*.html"))
    [cell] = (c for c in results.winner_map if (c.prompt_tokens, c.tpot_ms) == (222, 200))
    assert (cell.best, cell.tokens_per_s) == (results.best, results.layouts[0].tokens_per_s)
    write_json(tmp_path / "results.json", structs.replace(results, basis="measured"))
    assert splitserve(*words).code == 2
    assert read_results(tmp_path).basis == "measured"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--devices 73", "at most 72 devices"),
        ("--devices 4 --layout 3P+5D", "needs 8 devices"),
        ("--layout 2Atp3", "tp3 does not divide"),
        ("--layout 1Atp12", "whole machines"),
        ("--link nvlink", "has no NVLink"),
        ("--device h100 --weights nvfp4", "cannot compute with nvfp4"),
        ("--scenario offline --qps 3", "takes no --qps"),
        ("--scenario offline --concurrency 3", "takes no --concurrency"),
        ("--qps 3 --concurrency 3", "give one"),
        ("--concurrency 100001", "at most 100,000"),
        ("--acceptance 0.5", "give --speculation"),
        ("--speculation mtp2", "no layer for multi-token"),
        ("--backend sglang --layout 1P+1A", "SGLang"),
        ("--layout 1Adep8", "has none"),
        ("--qps nan", "give a rate"),
        ("--min-queries 10", "raise --min-queries to 459"),
        ("--layout 1A --kv-blocks 2", "the longest request"),
        ("--device cpu", "name a GPU with --device"),
        ("--calibration missing.json", "missing.json"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(flags, cause):
    outcome = splitserve("plan", *changed(REFERENCE, flags).split(), "--json")
    assert (outcome.code, outcome.out) == (2, "")
    assert cause in outcome.err and outcome.err.count("\n") == 1


def test_every_published_config_plans_on_the_smallest_worker_that_it_names(test_data):
    configs = sorted((test_data / "serving" / "configs").iterdir())
    assert len(configs) == 7
    for config in configs:
        flags = f"--model {config} --device h100 --workload 500:50 --concurrency 4 --layout"
        row = only(f"{flags} 1A")
        if row["error"]:
            row = only(f"{flags} {re.search('smallest worker .* as in (1A.*)', row['error'])[1]}")
        assert row["tokens_per_s"] > 0, config
