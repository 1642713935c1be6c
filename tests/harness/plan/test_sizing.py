"""`splitserve size`, as its users run it."""

import json
import math
from functools import cache

import numpy as np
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
        ("--offer h100:2:0", "from 1 to"),
        ("--offer h100:2:many", "h100:2.50:16"),
        ("--offer h100:2:8:1", "h100:2.50:16"),
        ("--offer h100:2 --layout 1P@h100+1D@h200", "on offer"),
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


def test_no_more_are_bought_than_are_on_offer_and_two_scarce_kinds_are_mixed(tmp_path):
    flags = f"{QUESTION} --qps 12"
    needed = sized(f"{flags} --offer h200:3")["offers"][0]["devices"]
    sizing = sized(f"{flags} --offer h200:3:{needed - 1} --offer h100:2:{needed - 1}")
    mixed, *alone = sizing["offers"]
    assert sizing["best"] == mixed["device"] == "h200+h100" and mixed["qps"] >= 12
    assert all(f"the {needed - 1} on offer" in each["error"] for each in alone)
    bought = {
        pool.device: mixed["replicas"] * pool.num_devices
        for pool in parse_layout(mixed["layout"]).pools
    }
    assert max(bought.values()) < needed
    assert mixed["price_per_hour"] == 3 * bought["h200"] + 2 * bought["h100"]
    assert f"{bought['h100']} x h100" in sizing["verdict"]

    (tmp_path / "size.json").write_text(json.dumps(sizing))
    words = ("--from", tmp_path / "size.json", "--target", "shell", "--out", tmp_path / "out")
    assert splitserve("deploy", *words).code == 0
    deployment = json.loads((tmp_path / "out/deployment.json").read_text())
    assert deployment["groups"] == mixed["plan"]["layouts"][0]["groups"]
    assert deployment["replicas"] == mixed["replicas"]


@pytest.mark.parametrize(
    ("flags", "machine"), [("h200:3", 8), ("gb200:6 --spare 1", 4), ("h200:3 --layout 3A", 8)]
)
def test_whole_machines_are_filled(flags, machine):
    [offer] = sized(f"{QUESTION} --qps 20 --whole-machines --offer {flags}")["offers"]
    for fleet in (offer, offer["aggregated"]):
        assert fleet["devices"] == fleet["replicas"] * parse_layout(fleet["layout"]).num_devices
        assert fleet["devices"] % machine == 0 and fleet["qps"] >= 20


def test_a_model_with_experts_gets_no_more_gpus_than_a_plan_shows_to_be_enough(test_data):
    model = test_data / "serving/configs/Qwen3-30B-A3B"
    flags = f"--model {model} --weights fp8 --workload 3000:300 --ttft-ms 1000 --tpot-ms 30"
    [offer] = sized(f"{flags} --qps 150 --offer h100:2")["offers"]
    assert offer["devices"] <= 22 and offer["aggregated"]["devices"] <= 34 and offer["qps"] >= 150


def test_a_trace_is_sized_for_its_peak_wherever_that_lies(tmp_path):
    """Four hours whose rate swings tenfold, and peaks at the 12 a second that is asked for."""
    rng, flags = np.random.default_rng(0), "--model llama2-70b --tpot-ms 40 --qps 12 --offer h200:3"
    steady = sized(f"{flags} --workload 2000:100 --devices 8")["offers"][0]
    for phase in (0, 0.5):
        times_s = np.cumsum(rng.exponential(1 / 3, 43_200))
        busy = 0.55 - 0.45 * np.cos(2 * np.pi * (times_s / 14_400 + phase))
        lines = (f"{time:.3f},2000,100" for time in times_s[rng.random(len(busy)) < busy])
        path = tmp_path / f"{phase}.csv"
        path.write_text("\n".join(["timestamp,input_length,output_length", *lines]))
        sizing = sized(f"{flags} --workload {path} --devices 8")
        assert abs(sizing["offers"][0]["devices"] - steady["devices"]) <= 1
        assert sizing["offers"][0]["qps"] >= 12
        assert any("peaks at 1.8" in note for note in sizing["notes"])
