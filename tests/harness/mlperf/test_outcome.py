from types import SimpleNamespace

import pytest

from harness.mlperf.outcome import outcome_of
from splitserve.config.spec import Spec


@pytest.mark.parametrize(
    ("num_late", "ending"),
    [(44, "but LoadGen's own times fail its early stopping"), (50, "may be")],
)
def test_the_reason_names_loadgen_where_our_own_count_would_pass(num_late, ending):
    stats = SimpleNamespace(
        ending="done", num_refused=0, num_one_token=0, num_done=6826, num_issued=6826
    )
    summary = SimpleNamespace(valid=False, unmet=("early stopping",), num_errors=0)
    tpot = SimpleNamespace(num_late=num_late, at_percentile_ms=39.8)
    spec = Spec(model="llama2-70b", device="h200", scenario="interactive")
    outcome, reason = outcome_of(spec, stats, summary, None, tpot)
    assert outcome == "too slow" and "where 49 may be" in reason and reason.endswith(ending)
