"""The choice among layouts, and its words."""

from types import SimpleNamespace

import pytest

from harness.plan.explain.ranking import best_first, contenders
from harness.plan.explain.verdict import at_most_load, of_offers
from harness.results import LayoutResult, Offer


def row(layout, low, middle, high, tuned=True):
    return LayoutResult(
        layout=layout,
        basis="predicted",
        valid=True,
        qps=1.0,
        tokens_per_s=middle,
        tokens_per_s_low=low,
        tokens_per_s_high=high,
        limited_by="",
        tuned=tuned,
    )


def ranked(*rows):
    return best_first(rows, error=0.05)


def test_among_layouts_too_close_to_call_the_better_low_end_wins():
    rows = ranked(row("2P+6D", 40, 100, 150), row("2P+3Dtp2", 85, 97, 110), row("8A", 30, 60, 90))
    assert [(each.layout, each.too_close_to_call) for each in rows] == [
        ("2P+3Dtp2", False),
        ("2P+6D", True),
        ("8A", False),
    ]
    words = at_most_load(rows, (), 0.05)
    assert "97 tokens/s (85 to 110)" in words and "2P+3Dtp2 has the best low end" in words
    assert words.endswith("The simplest of them to run is 2P+6D.")


def test_a_clear_winner_stays_first_but_the_sweep_names_whoever_leads_at_an_end():
    rows = ranked(row("2P+6D", 20, 100, 150), row("3P+5D", 15, 80, 140), row("8A", 30, 60, 90))
    assert contenders(rows) == ("2P+6D", "8A")
    words = at_most_load(rows, (), 0.05)
    assert "at the low end 8A leads, with 30 against 20" in words
    assert "`splitserve sweep --layout 2P+6D --layout 8A`" in words


def test_a_layout_that_leads_throughout_needs_no_sweep():
    rows = ranked(row("8A", 90, 100, 110), row("3P+5D", 70, 80, 90))
    assert contenders(rows) == () and "sweep" not in at_most_load(rows, (), 0.05)


def test_neither_an_untuned_row_nor_a_hybrid_that_ties_with_a_simpler_layout_wins():
    rows = ranked(
        row("2P+6A", 90.1, 100.1, 110), row("2P+6D", 90, 100, 110), row("8A", 95, 99, 110, False)
    )
    assert rows[0].layout == "2P+6D" and contenders(rows) == ()
    assert ranked(row("2P+6A", 90.1, 100.1, 110), row("8A", 90, 100, 110))[0].layout == "8A"
    assert ranked(row("2P+6A", 92, 102, 112), row("8A", 90, 100, 110))[0].layout == "2P+6A"


@pytest.mark.parametrize(
    ("simpler", "other"), [("8A", "2P+6A"), ("8A", "2P+6D"), ("3P+5D", "2P+6A")]
)
def test_a_layout_that_serves_no_more_than_a_simpler_one_wins_only_if_clearly_safer(simpler, other):
    rows = ranked(row(simpler, 90, 100, 110), row(other, 92, 99.3, 110))
    assert rows[0].layout == simpler and contenders(rows) == (simpler, other)
    rows = ranked(row(other, 94, 100.5, 110), row(simpler, 90, 100, 110))
    assert rows[0].layout == simpler and "best low end" not in at_most_load(rows, (), 0.05)
    assert ranked(row(simpler, 40, 100, 110), row(other, 90, 99.3, 110))[0].layout == other


@pytest.mark.parametrize(("best", "rival"), [("2P+6D", "8A"), ("8A", "2P+6D")])
@pytest.mark.parametrize(
    ("low", "rivals_high", "is_unsettled"), [(75, 95, True), (85, 105, True), (85, 95, False)]
)
def test_whether_to_split_is_unsettled_if_either_range_reaches_the_others_prediction(
    best, rival, low, rivals_high, is_unsettled
):
    rows = ranked(row(best, low, 100, 120), row(rival, 60, 80, rivals_high))
    words = at_most_load(rows, (), 0.05)
    assert ("Whether to split is within the planner's error" in words) == is_unsettled
    assert (f"sweep --layout {best} --layout {rival}`" in words) == is_unsettled
    assert contenders(rows) == (best, rival) * is_unsettled


@pytest.mark.parametrize(("saving", "ending"), [(0.1, "planner's error."), (0.3, "not splitting.")])
def test_a_saving_that_the_range_could_undo_is_said_to_be_within_the_error(saving, ending):
    offer = Offer(
        device="b200",
        price=1,
        layout="2P+6D",
        replicas=1,
        price_per_hour=8,
        aggregated=SimpleNamespace(layout="8A"),
        saving=saving,
        plan=SimpleNamespace(layouts=[row("2P+6D", 80, 100, 120)]),
    )
    assert of_offers([offer], 10, 0).endswith(ending)
