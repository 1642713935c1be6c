"""The range of a predicted rate."""

import msgspec
import pytest

from harness.plan.from_spec.machines import machine_for
from harness.plan.from_spec.questions import load_of
from harness.plan.loads.run import FINAL
from harness.plan.pools import with_costs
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
    load = load_of(results.spec, load_workload(results.spec))
    slower = with_costs(row.groups, machine_for(results.spec).edges[1].apply)
    run = load.most(slower, FINAL)
    assert row.tokens_per_s_low == pytest.approx(load.tokens_per_s(run), rel=0.02)


def test_a_step_near_the_bound_has_a_wide_range_in_which_the_winner_changes():
    def low_share(row):
        return row["tokens_per_s_low"] / row["tokens_per_s"]

    plan, found = planned(INTERACTIVE), rows(INTERACTIVE)
    assert low_share(found["2P+6D"]) < 0.75 < low_share(found["2P+3Dtp2"])
    assert {"2P+6D", "2P+3Dtp2"} <= set(plan["contenders"])
    assert "The winner changes inside the range" in plan["verdict"]
