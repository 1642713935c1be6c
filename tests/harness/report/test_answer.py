"""What the page opens with."""

from pathlib import Path

import pytest
from msgspec import structs

from harness.results import Sizing, read_results
from splitserve.config.spec import Spec
from splitserve.files import read_json
from tests.harness.mlperf.command import splitserve
from tests.harness.report import made_up
from tests.harness.report.made_up import failed, layout_result, results_of
from tests.harness.report.test_report import Page

STORED = Path(__file__).parents[2] / "promises/3baea85"


def answer(results, sizing=None):
    return Page(results, sizing).sections["answer"]


def test_a_priced_plan_has_the_engine_the_gpus_of_all_replicas_and_both_costs():
    spec = Spec(model="llama2-70b", device="h200", backend="vllm", price=2.5, replicas=2)
    words = answer(structs.replace(made_up.plan(), spec=spec))
    assert "Split. Run 2 replicas of 3P+5D (3 prefill workers and 5 decode workers)." in words
    assert "Each replica is predicted to serve 29,700 tokens/s at 110 queries/s, within" in words
    assert "Engine vLLM GPUs 16 H200 Cost a month 29,200 730 hours at 40.00" in words
    assert f"generated tokens {40 / (2 * 29_700 * 3600) * 1e6:.3g} " in words
    assert "Gain over not splitting +10% " in words


@pytest.mark.parametrize("command", ["plan", "sweep"])
def test_without_a_price_it_says_how_to_get_the_costs(command):
    words = answer(made_up.SHAPES[command]())
    assert f"Cost a month No price run {command} again with --price" in words
    assert "generated tokens No price" in words


def test_gpus_are_counted_by_kind_and_shared_ones_once():
    mixed = results_of([layout_result("2Ptp2@h100+3D@h200", 10)])
    assert "GPUs 7 4 H100 and 3 H200" in answer(mixed)
    spec = Spec(devices=2, oversubscribe=True, price=1)
    shared = results_of([layout_result("2P+2D", 10)], spec=spec)
    assert "CPU cores 2 Cost a month 1,460" in answer(shared)


@pytest.mark.parametrize(
    ("rival", "opening", "gain"),
    [
        (layout_result("8A", 125), "Do not split. Run 8A", "None \u221220% tokens/s of 3P+5D"),
        (layout_result("8A", 99, too_close_to_call=True), "Whether to split is too", "+1.0%"),
        (layout_result("8A", 100), "At this rate, either way will do", "None at this rate"),
        (layout_result("8A", 1, valid=False), "Split. Run 3P+5D", "Only a split works"),
        (layout_result("4A", 80), "The leader is 3P+5D", "None \u221238% tokens/s a GPU"),
        (layout_result("4P+4D", 80), "The leader is 3P+5D", "Not compared"),
        (failed("8A"), "The leader is 3P+5D", "Not compared"),
        (structs.replace(failed("8A"), error=None), "The leader is 3P+5D", "Not compared"),
    ],
)
def test_the_advice_claims_no_more_than_was_compared(rival, opening, gain):
    words = answer(results_of([layout_result("3P+5D", 100), rival]))
    assert words.startswith(f"The answer predicted {opening}")
    assert f"Gain over not splitting {gain}" in words


def test_a_stored_sizing_has_its_whole_fleet_at_the_rate_asked_for(tmp_path):
    assert not splitserve("report", STORED / "size", "--out", tmp_path).code
    results, sizing = read_results(STORED / "size"), read_json(STORED / "size/results.json", Sizing)
    assert "Every offer" in (tmp_path / "report.html").read_text()
    words = answer(results, sizing)
    assert "4 replicas of 1P+1Dtp2" in words and "1 of them spare" in words
    assert "GPUs 12 H100 Cost a month 21,900" in words and "generated tokens 0.287" in words
    assert "Splitting saves nothing" in words  # unsplit B200s cost as much

    best, other, *_ = sizing.offers
    dearer = structs.replace(other, aggregated=structs.replace(other.aggregated, price_per_hour=40))
    words = answer(
        results, structs.replace(sizing, offers=(structs.replace(best, aggregated=None), dearer))
    )
    assert "Split. Run 4 replicas" in words and "25% cheaper 7,300 a month less" in words
