"""The fit against a known answer, and the stored constants against the published results."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

from benchmarks.planner_fit.cross_validation import errors_of, left_out_constants, left_out_edges
from benchmarks.planner_fit.fitting import Fitter
from benchmarks.planner_fit.mlperf_results import best_by_machine, mlperf_replays, read_rows
from benchmarks.planner_fit.peer import peer_errors
from benchmarks.planner_fit.serving_results import ServingReplay, read_serving_rows, serving_replays
from benchmarks.planner_fit.split_choice import choices
from harness.plan.costs.fitted import fitted
from harness.plan.progress import in_parallel
from splitserve.config.engines import ALL_KERNELS
from splitserve.errors import BadInput
from tests.harness.mlperf.command import splitserve


@pytest.fixture(scope="module")
def rows(test_data):
    return read_rows(test_data / "mlperf_results.csv")


@pytest.fixture(scope="module")
def small_machines(rows):
    return [each for each in mlperf_replays(rows) if each.row.best.num_devices <= 8]


@pytest.fixture(scope="module")
def serving(test_data):
    """Every eleventh row. `python -m benchmarks.planner_fit.error_table` takes them all."""
    found = [row for row in read_serving_rows(test_data / "serving/measured.csv") if row.layout]
    return [ServingReplay(row, test_data / "serving/configs") for row in found[::11]]


def test_the_stored_published_results_are_the_tables_best(rows):
    assert fitted().published == best_by_machine(rows)


def test_every_stored_constant_is_positive_and_the_edges_lie_on_both_sides():
    for kernels in ALL_KERNELS:
        assert min(structs.astuple(fitted().fit.constants(kernels))) > 0
        assert all(each[kernels][0] < 1 < each[kernels][1] for each in fitted().edges.values())


def test_every_published_rate_has_the_same_weight_in_the_fit(small_machines, serving):
    assert {replay.weights[0] for replay in (*small_machines, *serving)} == {1.0}


def test_the_documented_predictions_are_still_the_planners(small_machines):
    """If they are not, `python -m benchmarks.planner_fit.error_table` prints the new ones."""
    page = (Path(__file__).parents[2] / "docs/cost-model.md").read_text()

    def check(replay):
        published = f"{replay.row.best.tokens_per_s:,.0f}"
        documented = re.search(rf"\| {published} \| ([\d,]+) \|", page)[1].replace(",", "")
        point = replay.at_best_rate(replay.constants_in(fitted().fit))
        assert point.tokens_per_s == pytest.approx(int(documented), rel=0.02), replay.row.best

    assert len(in_parallel(check, small_machines)) == 14


def test_closed_loops_are_predicted(serving):
    errors = errors_of(serving, [replay.constants_in(fitted().fit) for replay in serving])
    assert (np.median(np.abs(np.expm1(errors)), axis=0) < [0.08, 0.09, 0.3]).all()


def test_the_error_table_holds_what_plan_prints(serving):
    replay = next(each for each in serving if each.layout.prefill and each.spec.speculation)
    spec = replay.spec
    [row] = splitserve(
        *("plan", "--json", "--model", spec.model, "--device", spec.device),
        *("--backend", spec.backend, "--weights", spec.weights, "--workload", spec.workload),
        *("--speculation", spec.speculation, "--concurrency", spec.concurrency),
        *("--layout", replay.layout),
    ).document["layouts"]
    constants = replay.constants_in(fitted().fit)
    printed = [row["tokens_per_s"], row["tpot_median_ms"], row["ttft_median_ms"]]
    assert np.exp(replay.simulated(constants)) == pytest.approx(printed)
    high, low = (np.exp(replay.simulated(constants, edge)[0]) for edge in replay.machine.edges)
    assert (low, high) == pytest.approx((row["tokens_per_s_low"], row["tokens_per_s_high"]))


def test_the_peer_predicts_an_ordinary_row(serving):
    replay = next(each for each in serving if each.row.name.startswith("Llama"))
    assert abs(peer_errors([replay])[0, :2]).max() < np.log(2)


class MadeUpRun:
    """Its time is `arithmetic` alone, which really was `truth`."""

    weights = np.full(3, 50.0)
    kernels = "trtllm"

    def __init__(self, group, truth):
        self.spec, self.family = SimpleNamespace(device=group), group
        self.measured = np.log([truth] * 3)

    def constants_in(self, fit):
        return fit.constants("trtllm")

    def estimated(self, constants):
        return np.log([3 * constants.arithmetic] * 3)

    def simulated(self, constants):
        return np.log([constants.arithmetic] * 3)


@pytest.mark.parametrize("way", ["GPU", "family"])
def test_a_fit_follows_most_results_and_what_is_left_out_has_no_say_in_its_own(way):
    runs = [*(MadeUpRun("many", 1.3) for _ in range(5)), MadeUpRun("one", 0.9)]
    fitter = Fitter(runs)
    assert fitter.fit.constants("trtllm").arithmetic == pytest.approx(1.3, rel=0.02)
    without = [each.arithmetic for each in left_out_constants(fitter, way)]
    assert without == pytest.approx([0.9] * 5 + [1.3], rel=0.02)


def test_a_left_out_gpus_errors_do_not_widen_its_own_range(serving):
    is_odd = np.array([replay.spec.device == "h200" for replay in serving])
    edges = left_out_edges(serving, "GPU", [np.outer(is_odd, [1.0, 0, 0])])
    slowest = np.array([max(slow for _, slow in each["dense"].values()) for each in edges])
    assert slowest[is_odd].max() < 1.1 and slowest[~is_odd].min() > 2


def test_a_split_is_judged_against_the_aggregated_frontier_at_its_own_speed():
    same = {
        "model": "m",
        "gpu": "g",
        "engine": "e",
        "precision": "p",
        "workload": "w",
        "speculation": None,
    }
    rows = [SimpleNamespace(**same, gpus=n, prefill_workers=n - 1) for n in (1, 1, 2, 2)]
    measured = np.log([[100, 10], [400, 40], [500, 20], [5000, 80]])  # the last has no rival
    [choice] = choices(rows, measured, measured - [[0, 0], [0, 0], [0.3, 0], [0, 0]])
    assert choice == pytest.approx((np.log(250 / 200), np.log(250 / 200) - 0.3))
    assert not choice.is_right and choices(rows, measured, measured)[0].is_right


def test_a_newer_row_has_its_checkpoints_config_no_ttft_and_few_containers(test_data, tmp_path):
    head, *lines = (test_data / "serving-2/measured.csv").read_text().splitlines()
    trusted = next(line for line in lines if "M2.5-NVFP4" in line and ",pooled,1," in line)
    table = tmp_path / "measured.csv"
    table.write_text("\n".join((head, trusted, trusted.replace(",pooled,1,", ",pooled,3,"))))
    (tmp_path / "configs").symlink_to(test_data / "serving-2/configs")
    [replay] = serving_replays(table)
    assert replay.spec.model.endswith("MiniMax-M2.5-NVFP4") and replay.family == "minimax_m2"
    assert replay.weights.tolist() == [1, 1, 0]
    assert abs(errors_of([replay], [replay.constants_in(fitted().fit)])[0, 0]) < 0.2


@pytest.mark.parametrize("read", [read_rows, read_serving_rows])
def test_another_table_is_refused(tmp_path, read):
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    with pytest.raises(BadInput, match="not a table of"):
        read(tmp_path / "other.csv")
