"""The range of a predicted rate."""

import msgspec
import pytest

from harness.plan.costs.machines import machine_for
from harness.plan.search.error_range import at_edge
from harness.plan.search.rate import FINAL_PRECISION, best_rate
from harness.plan.search.runs import Runs
from harness.results import Results
from harness.workload.load import load_workload
from tests.harness.plan.plans import INTERACTIVE, REFERENCE, only, planned, rows


def test_every_valid_rate_lies_inside_its_range():
    offline = only(f"{REFERENCE} --layout 8A --scenario offline")
    valid = [row for row in rows(f"{REFERENCE} --devices 8").values() if row["valid"]]
    for row in (offline, *valid):
        assert row["tokens_per_s_low"] < row["tokens_per_s"] < row["tokens_per_s_high"], row[
            "layout"
        ]


def test_the_low_end_is_the_rate_of_the_same_settings_on_slower_steps():
    results = msgspec.convert(planned(INTERACTIVE), Results)
    [row] = (each for each in results.layouts if each.layout == "2P+6D")
    runs = Runs(results.spec, load_workload(results.spec))
    slower = at_edge(row.groups, machine_for(results.spec).edges[1])
    rate = best_rate(runs, slower, precision=FINAL_PRECISION, short=False)
    assert row.tokens_per_s_low == pytest.approx(runs.tokens_per_s(rate.run), rel=0.02)


def test_a_step_near_the_bound_has_a_wide_range_in_which_the_winner_changes():
    def low_share(row):
        return row["tokens_per_s_low"] / row["tokens_per_s"]

    plan, found = planned(INTERACTIVE), rows(INTERACTIVE)
    assert low_share(found["2P+6D"]) < 0.75 < low_share(found["2P+3Dtp2"])
    assert {"2P+6D", "2P+3Dtp2"} <= set(plan["contenders"])
    assert "The winner changes inside the range" in plan["verdict"]
