"""`splitserve plan --concurrency`."""

import pytest

from tests.harness.plan.plans import only, planned, rows

LOOP = "--model llama2-70b --device h200 --devices 4 --workload 820-1024:82-102"


def test_every_row_has_its_figures_whether_or_not_it_meets_the_bounds():
    plan = planned(f"{LOOP} --concurrency 64 --tpot-ms 1")
    assert plan["best"] is None and "No layout meets the bounds" in plan["verdict"]
    assert {"4A", "1P+3D"} <= {row["layout"] for row in plan["layouts"]}
    for row in plan["layouts"]:
        assert not row["valid"] and row["concurrency"] == 64
        assert 0 < row["tokens_per_s_low"] < row["tokens_per_s"] < row["tokens_per_s_high"]
        assert row["ttft_median_ms"] > 0 and row["tpot_median_ms"] > 1


def test_the_requests_in_flight_are_the_rate_times_a_requests_life():
    row = planned(f"{LOOP} --concurrency 64")["layouts"][0]
    life_s = (row["ttft_mean_ms"] + 91 * row["tpot_mean_ms"]) / 1000
    assert row["qps"] * life_s == pytest.approx(64, rel=0.08)


def test_the_curve_trades_speed_a_user_for_throughput_and_each_point_is_a_plan():
    best = planned(f"{LOOP} --concurrency 64")["layouts"][0]
    points = best["points"]
    assert [point["concurrency"] for point in points] == [1, 2, 4, 8, 16, 32, 64, 128, 256]
    for key in ("tokens_per_s", "tpot_median_ms"):
        figures = [point[key] for point in points[2:]]
        assert figures == sorted(figures)
    named = only(f"{LOOP} --concurrency 16 --layout {best['layout']}")
    assert named["tokens_per_s"] == points[4]["tokens_per_s"]


def test_bounds_rule_a_layout_out_only_if_the_user_gave_them():
    flags = f"{LOOP} --concurrency 256 --layout 4A --layout 2P+2D"
    assert planned(flags)["best"] == "4A" and not rows(flags)["4A"]["valid"]
    bounded = f"{flags} --ttft-ms 100000 --tpot-ms {1.05 * rows(flags)['2P+2D']['tpot_p99_ms']}"
    assert rows(bounded)["2P+2D"]["valid"] and planned(bounded)["layouts"][0]["valid"]
    # Smaller steps keep the prompts from stalling the aggregated workers' streams.
    assert rows(bounded)["4A"]["tpot_p99_ms"] < rows(flags)["4A"]["tpot_p99_ms"] or (
        planned(bounded)["best"] == "2P+2D"
    )


def test_drafts_reach_the_engine_and_more_of_them_kept_is_faster(test_data):
    model = test_data / "serving" / "configs" / "DeepSeek-R1-0528"
    flags = f"--model {model} --device h200 --layout 1Atep8 --workload 500:200 --concurrency 4"
    few, many = (only(f"{flags} --speculation mtp2 --acceptance {kept}") for kept in (0.3, 0.9))
    engine = many["groups"][0]["engine"]
    assert (engine["num_drafts"], engine["acceptance"]) == (2, 0.9)
    assert engine["max_num_tokens"] >= 3 * engine["max_batch_size"]
    assert few["tpot_median_ms"] / many["tpot_median_ms"] == pytest.approx(2.71 / 1.39, rel=0.15)
