import statistics

import pytest

from harness.plan.costs.fitted import fitted
from harness.plan.fit.fitting import family_of
from harness.plan.fit.published import best_by_machine, read_rows, replays_of
from harness.plan.parallel import in_parallel
from splitserve.errors import BadInput


@pytest.fixture(scope="module")
def rows(test_data):
    return read_rows(test_data / "mlperf_results.csv")


def test_the_stored_published_results_are_the_tables_best(rows):
    assert fitted().published == best_by_machine(rows)


def test_published_rates_of_single_machines_are_predicted(rows):
    """`python -m harness.plan.fit.error_table` adds the racks, which take too long here."""

    def error(replay):
        point = replay.at_best_rate(fitted().constants[family_of(replay)])
        return abs(point.valid * point.tokens_per_s / replay.row.best.tokens_per_s - 1)

    errors = in_parallel(error, replays_of([row for row in rows if row.best.num_devices <= 8]))
    assert len(errors) == 15
    assert statistics.median(errors) <= 0.04 and max(errors) <= 0.2


def test_another_table_is_refused(tmp_path):
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    with pytest.raises(BadInput, match="not a table of MLPerf results"):
        read_rows(tmp_path / "other.csv")
