"""`splitserve size`, as its users run it."""

import json
import math
from functools import cache

import pytest

from harness.results import read_results
from splitserve.config.layout import parse_layout
from splitserve.errors import BadInput
from tests.harness.mlperf.command import splitserve
from tests.harness.plan.plans import QUICK, planned, rows

QUESTION = "--model llama2-70b --workload 2000:100 --tpot-ms 40 --min-duration-s 60"
OFFERS = "--qps 30 --offer h200:3 --offer b200:5.50 --devices 3"


@cache
def sized(flags):
    outcome = splitserve("size", *flags.split(), "--json")
    assert outcome.code == 0, outcome.err
    return outcome.document


def low_qps(row):
    return row["qps"] * row["tokens_per_s_low"] / row["tokens_per_s"]


def test_each_offer_adds_up_and_the_cheapest_is_best():
    sizing = sized(f"{QUESTION} {OFFERS}")
    offers = sizing["offers"]
    assert (sizing["format"], sizing["basis"]) == (1, "predicted")
    assert sizing["best"] == min(offers, key=lambda offer: offer["price_per_hour"])["device"]
    for offer in offers:
        assert offer["devices"] == offer["replicas"] * parse_layout(offer["layout"]).num_devices
        assert offer["price_per_hour"] == offer["devices"] * offer["price"]
        assert offer["cost_per_million_tokens"] == pytest.approx(offer["price_per_hour"] / 10.8)
        assert offer["qps"] >= 30 > offer["qps"] * (1 - 1 / offer["replicas"])
        unsplit = offer["aggregated"]
        assert "P" not in unsplit["layout"]
        assert offer["saving"] == pytest.approx(1 - offer["devices"] / unsplit["devices"])
        assert offer["saving"] >= 0


def test_the_fleet_holds_at_the_low_end_of_its_plan_and_no_planned_layout_needs_fewer_gpus():
    [offer] = (each for each in sized(f"{QUESTION} {OFFERS}")["offers"] if each["device"] == "h200")
    flags = f"{QUESTION} --device h200"
    row = rows(f"{flags} --layout {offer['layout']}")[offer["layout"]]
    assert offer["qps"] == pytest.approx(offer["replicas"] * low_qps(row), rel=0.02)
    for devices in (2, 3):
        best = planned(f"{flags} --devices {devices}")["layouts"][0]
        assert devices * math.ceil(30 / low_qps(best) / 1.02) >= offer["devices"]


def test_spares_add_replicas_and_price_but_no_rate():
    flags = f"{QUESTION} --qps 30 --offer h200:3 --layout 2A"
    [plain], [spared] = (sized(f"{flags} --spare {count}")["offers"] for count in (0, 2))
    assert spared["replicas"] == plain["replicas"] + 2 and spared["qps"] == plain["qps"]
    assert spared["price_per_hour"] == plain["price_per_hour"] + 2 * 2 * 3


def test_deploy_takes_the_printed_result_with_its_replicas_and_settings(tmp_path):
    sizing, saved = sized(f"{QUESTION} {OFFERS}"), tmp_path / "size.json"
    saved.write_text(json.dumps(sizing))
    best, other = sizing["offers"]
    assert read_results(saved, other["device"]).best == other["layout"]
    with pytest.raises(BadInput, match="no offer of a100"):
        read_results(saved, "a100")
    out = tmp_path / "out"
    outcome = splitserve("deploy", "--from", saved, "--target", "shell", "--out", out)
    assert outcome.code == 0, outcome.err
    deployment = json.loads((out / "deployment.json").read_text())
    assert (deployment["device"], deployment["replicas"]) == (best["device"], best["replicas"])
    assert deployment["groups"] == best["plan"]["layouts"][0]["groups"]


def test_an_offer_that_cannot_serve_says_why_beside_those_that_can(tmp_path):
    flags = "--weights fp8 --qps 0.1 --devices 1 --offer a100:1 --offer l40s:1 --offer h200:3"
    outcome = splitserve("size", *QUESTION.split(), *flags.split(), "--out", tmp_path)
    assert "cannot compute with fp8" in outcome.out and "is 2 x l40s" in outcome.out
    assert "1 x 1A on 1 x h200, at 3.00 an hour" in outcome.out
    assert read_results(tmp_path).spec.device == "h200"


def test_bounds_that_no_fleet_meets_are_an_answer_with_the_nearest_that_one_does():
    flags = f"--model llama2-70b --workload 200:20 --qps 0.01 --offer h200:3 --devices 1 {QUICK}"
    sizing = sized(f"{flags} --tpot-ms 2")
    assert sizing["best"] is None
    nearest = sizing["offers"][0]["error"].partition("that works is ")[2].partition(",")[0]
    assert sized(f"{flags} {nearest}")["best"] == "h200"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--offer h100", "like h100:2.50"),
        ("--offer h100:nan", "give a price"),
        ("--offer h100:-1", "give a price"),
        ("--offer tpu:1", "must be one of"),
        ("--offer h100:1 --offer H100:2", "offered twice"),
        ("--offer h100:1 --spare -1", "--spare -1"),
        ("--offer h100:1 --qps 0", "give a rate"),
        ("--offer h100:1 --devices 73", "at most 72"),
        ("--offer h100:1 --weights nvfp4", "cannot compute with nvfp4"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(flags, cause):
    outcome = splitserve("size", "--model", "llama2-70b", "--qps", 5, *flags.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert cause in outcome.err and outcome.err.count("\n") == 1
