"""MLPerf's published results, and what the planner predicts for each."""

import csv
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import structs

from benchmarks.planner_fit.replay import Replay
from harness.models import PRESETS
from harness.plan.api import with_usual_length
from harness.plan.costs.fitted import BestResult, Constants
from harness.plan.costs.steady import Floats, average_step_ms, steady_state
from harness.plan.from_spec.questions import question_of
from harness.plan.loads.rate import Rate
from harness.plan.loads.run import FINAL
from harness.results import LoadPoint
from harness.workload.load import load_workload
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.spec import Device, PoolSpec, Scenario, Spec, Weights
from splitserve.errors import BadInput

_DEVICES: dict[str, Device] = {
    "RTX PRO 6000": "rtx-pro-6000",
    **{f" {name.upper()}": name for name in ("gb200", "gb300", "b200", "b300")},
    **{f" {name.upper()}": name for name in ("h100", "h200", "l40s", "a100")},
}
_IS_VALID = {"VALID": True, "INVALID": False}
_WEIGHTS: dict[str, Weights] = {"fp4": "nvfp4", "fp8": "fp8"}
_SCENARIOS: dict[str, Scenario] = {
    each.title(): each for each in ("offline", "server", "interactive")
}
_TPOT_BOUND_SHARE = 0.93  # nearer its bound than this, TPOT is what limits the rate


@dataclass(frozen=True)
class Row:
    best: BestResult
    layout: Layout
    qps: float | None  # as scheduled; Offline has none, and no latencies
    ttft_mean_ms: float | None
    tpot_mean_ms: float | None
    max_batch_size: int | None
    max_num_tokens: int | None
    kv_fraction: float | None

    @property
    def spec(self) -> Spec:
        """What a user would ask, leaving the settings to the planner."""
        best = self.best
        spec = Spec(
            model=best.model,
            weights=best.weights,
            device=best.device,
            devices=best.num_devices,
            scenario=best.scenario,
            layouts=(str(self.layout),),
        )
        return with_usual_length(spec)

    @property
    def spec_as_run(self) -> Spec:
        """A split's published batch size is its decode workers', and its budget its prefill's."""
        if self.layout.prefill:
            return structs.replace(
                self.spec,
                prefill=PoolSpec(max_num_tokens=self.max_num_tokens),
                decode=PoolSpec(max_batch_size=self.max_batch_size),
            )
        return structs.replace(
            self.spec,
            max_batch_size=self.max_batch_size,
            max_num_tokens=self.max_num_tokens,
            kv_fraction=self.kv_fraction,
        )


def read_rows(path: Path) -> list[Row]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = csv.DictReader(file, restval="")
            return [_row(cells) for cells in rows if _IS_VALID[cells["valid"].strip().upper()]]
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, ValueError, csv.Error) as error:
        cause = f"a missing column or unknown value, {error}" if type(error) is KeyError else error
        raise BadInput(f"{path} is not a table of MLPerf results: {cause}") from error


def _row(cells: dict[str, str]) -> Row:
    def number(name: str) -> float | None:
        """Of several values in a submitter's file, the first."""
        text = cells[name].partition("|")[0]
        return float(text) if text and " " not in text else None

    def count(name: str) -> int | None:
        return int(number(name) or 0) or None

    num_devices = int(cells["gpus"])
    layout = Layout(None, Pool(Role.AGGREGATED, num_devices))
    if cells["serving"] == "disaggregated":
        prefill, decode = int(cells["prefill_gpus"]), int(cells["decode_gpus"])
        layout = Layout(Pool(Role.PREFILL, prefill), Pool(Role.DECODE, decode))
    best = BestResult(
        model=_named_in(cells["model"], PRESETS),
        weights=_WEIGHTS[cells["weights"]],
        device=_DEVICES[_named_in(cells["accelerator"], _DEVICES)],
        num_devices=num_devices,
        scenario=_SCENARIOS[cells["scenario"]],
        tokens_per_s=float(cells["tokens_per_s"]),
        source=f"MLPerf Inference {cells['round']}, {cells['submitter']}, {cells['system']}",
    )
    return Row(
        best,
        layout,
        number("scheduled_qps"),
        number("ttft_mean_ms"),
        number("tpot_mean_ms"),
        count("max_batch"),
        count("max_num_tokens"),
        number("kv_mem_frac"),
    )


def _named_in(cell: str, names: Iterable[str]) -> str:
    for name in names:
        if name in cell:
            return name
    raise KeyError(cell)


def best_aggregated(rows: list[Row]) -> list[Row]:
    """For each GPU, model and scenario, the row with the most tokens/s a GPU."""
    found = {}
    for row in sorted(rows, key=lambda row: row.best.tokens_per_s / row.best.num_devices):
        if row.layout.prefill is None:
            found[row.best.device, row.best.model, row.best.scenario] = row
    return [found[key] for key in sorted(found)]


def best_by_machine(rows: list[Row]) -> tuple[BestResult, ...]:
    ranked = sorted((row.best for row in rows), key=lambda best: best.tokens_per_s)
    found = {(best.device, best.num_devices, best.model, best.scenario): best for best in ranked}
    return tuple(found[key] for key in sorted(found))


class MlperfReplay(Replay):
    """With the submitter's settings where they are known.

    Its figures are the best valid rate's tokens/s, and mean TPOT and TTFT at the published load.
    """

    def __init__(self, row: Row) -> None:
        spec = row.spec_as_run
        super().__init__(spec, row.layout, question_of(spec, load_workload(spec)))
        self.row = row
        if isinstance(self.load, Rate):
            self.load = replace(self.load, has_queue=False)  # no submitter had ours
        self.measured = np.log(
            [row.best.tokens_per_s, row.tpot_mean_ms or 1, row.ttft_mean_ms or 1]
        )
        # A split's rate was not at its limit, and TTFT near saturation says little of step times.
        self.weights = np.array([not row.layout.prefill, bool(row.tpot_mean_ms), 0], np.float64)
        self._most_step_ms = math.inf

    def at_best_rate(self, constants: Constants) -> LoadPoint:
        groups, start = self.groups(constants), self.row.qps
        run = self.load.bisect(groups, FINAL, start) if start else self.load.most(groups, FINAL)
        return self.load.point(run)

    def at_published_load(self, constants: Constants) -> LoadPoint:
        assert self.row.qps is not None
        return self.load.point(self.load.run(self.groups(constants), self.row.qps))

    def estimated(self, constants: Constants) -> Floats:
        row, group = self.row, self.repriced(constants)[-1]
        qps = steady_state(group, self.load.request, self._most_step_ms).qps
        step_ms = self._step_ms(group, row.qps or qps, row.tpot_mean_ms or 1)
        return np.log([max(qps, 0.01), step_ms, 1])

    def simulated(self, constants: Constants) -> Floats:
        """Near saturation TPOT swings with the least change of speed. So its figure here is the
        step that the published rate and TPOT imply, as the simulated best rate corrects it."""
        row, group = self.row, self.repriced(constants)[-1]
        point, tpot_a_step, self._most_step_ms = None, 1.0, math.inf
        if not row.layout.prefill:
            point = self.at_best_rate(constants)
        if point and point.tpot_mean_ms and point.tpot_p99_ms:
            step_ms = self._step_ms(group, point.qps, point.tpot_mean_ms)
            tpot_a_step = point.tpot_mean_ms / step_ms
            if point.tpot_p99_ms > _TPOT_BOUND_SHARE * self.load.bounds.tpot_ms:
                self._most_step_ms = step_ms
        tpot_ms = self._step_ms(group, row.qps or 1, row.tpot_mean_ms or 1) * tpot_a_step
        return np.log([point.tokens_per_s if point else 1, tpot_ms, 1])

    def _step_ms(self, group: WorkerGroup, qps: float, tpot_ms: float) -> float:
        """The time of the average step that this rate and TPOT imply."""
        assert group.costs is not None
        requests = np.array(qps / group.pool.count * tpot_ms / 1000)
        prefills = requests * (self.layout.prefill is None)
        return float(average_step_ms(group.costs, self.load.request, prefills, requests))


def mlperf_replays(rows: list[Row]) -> list[MlperfReplay]:
    """The runs that say most: those nearest each GPU's limit, and every split."""
    chosen = best_aggregated(rows) + [row for row in rows if row.layout.prefill]
    if not chosen:
        raise BadInput("the table has no valid result")
    return [MlperfReplay(row) for row in chosen]
