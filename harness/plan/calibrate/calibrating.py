"""Find the correction that brings the simulator nearest to a user's measurements."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs
from scipy.optimize import approx_fprime, least_squares

from harness.models import weights_of
from harness.plan.calibrate.measurements import Measurement
from harness.plan.costs.calibration import Calibration, Correction
from harness.plan.costs.steady import Floats
from harness.plan.from_spec.questions import load_of, question_of
from harness.plan.loads.rate import Rate
from harness.plan.loads.run import FINAL
from harness.plan.loads.sessions import Sessions
from harness.plan.pools import with_costs
from harness.plan.progress import in_parallel
from harness.plan.settings.chooser import EngineSettingsChooser
from harness.results import LoadPoint
from harness.workload.load import load_workload
from splitserve.errors import BadInput

# How far the logarithms of the first two factors may plausibly move together, and apart. One run
# cannot tell them apart, and then they stay close. The third is a split's own factor.
_SPREADS = np.array([[0.5, 0.06, 0.0], [0.5, -0.06, 0.0], [0.0, 0.0, 0.3]])
_SLOPE_STEP = 0.025  # of a factor; simulated figures jitter, and a slope must see past that
# Errors are logarithms of ratios. Beyond the outlier's size one counts in proportion, no longer
# squared, and then each `_NOISE` of it weighs as much as moving an unknown by its spread.
_OUTLIER, _NOISE = 0.08, 0.011
_MOST_FACTOR = 30.0
_MOST_LENGTH_MISMATCH = 1.25
# The best rate is what a plan is for. TTFT holds delays outside the workers, and swings widely.
_RATE_WEIGHT, _TPOT_WEIGHT, _TTFT_WEIGHT = 2.0, 1.0, 0.1


class Figure(NamedTuple):
    name: str
    measured: float
    predicted: float
    weight: float

    @property
    def log_error(self) -> float:
        return math.log(max(self.predicted / self.measured, 1e-3))


class _SimulatedLayout:
    """A measured layout in the simulator."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement
        layout, concurrency = measurement.layout, measurement.points[0].concurrency
        spec = structs.replace(measurement.spec, calibration=None, concurrency=concurrency)
        workload = load_workload(spec)
        question, self._load = (
            question_of(spec, workload),
            load_of(spec, workload, whole_trace=False),
        )
        request = self._load.request
        ours, theirs = request.decodes + 1, measurement.tokens_per_sample
        if theirs and max(ours / theirs, theirs / ours) > _MOST_LENGTH_MISMATCH:
            raise BadInput(
                f"{measurement.source} has answers of {theirs:.0f} tokens, but workload "
                f"{workload.name} has {ours:.0f}: give the --model and --workload that ran"
            )
        groups = measurement.groups
        if len(groups) != len(layout.pools):
            groups = EngineSettingsChooser(question).groups(layout)
        engines = [group.engine for group in groups]
        if min(each.num_blocks * each.block_size for each in engines) < workload.longest_request:
            raise BadInput(f"{measurement.source} was not measured with workload {workload.name}")
        self._groups = tuple(
            structs.replace(g, costs=question.machine(g.pool).costs(layout, g.pool, request))
            for g in groups
        )

    def figures(self, correction: Correction) -> Iterator[Figure]:
        load, layout = self._load, self.measurement.layout
        groups = with_costs(self._groups, correction.for_layout(layout).apply)
        for point in self.measurement.points:
            ours = load.point(load.run(groups, load.amount_in(point), short=load.yields_to_bounds))
            for name, key, weight in _telling_figures(ours):
                measured, predicted = getattr(point, key), getattr(ours, key)
                if measured and measured > 0 and predicted:
                    yield Figure(f"{layout} {name}", measured, predicted, weight)
        passed = max((load.amount_in(p) for p in self.measurement.points if p.valid), default=0)
        if passed and isinstance(load, Rate):
            most, unit = load.bisect(groups, FINAL, passed).served_qps, "queries/s"
            if isinstance(load, Sessions):
                passed, most, unit = load.sessions_at(passed), load.sessions_at(most), "sessions"
            if self.measurement.found_limit:
                yield Figure(f"{layout} best valid {unit}", passed, most, _RATE_WEIGHT)
            else:  # a valid run shows only that the limit is no lower
                yield Figure(f"{layout} valid at {unit}", passed, min(most, passed), _RATE_WEIGHT)


def _telling_figures(point: LoadPoint) -> list[tuple[str, str, float]]:
    """The name, key and weight of each figure that depends on the workers' speed."""
    if point.concurrency:
        at = f"with {point.concurrency} in flight"
        return [
            (f"tokens/s {at}", "tokens_per_s", _RATE_WEIGHT),
            (f"median TPOT, ms, {at}", "tpot_median_ms", _TPOT_WEIGHT),
            (f"median TTFT, ms, {at}", "ttft_median_ms", _TTFT_WEIGHT),
        ]
    if point.ttft_mean_ms is None:
        return [("Offline tokens/s", "tokens_per_s", _RATE_WEIGHT)]
    at = f"at {point.qps:.3g} queries/s, ms"
    return [
        (f"mean TPOT {at}", "tpot_mean_ms", _TPOT_WEIGHT),
        (f"mean TTFT {at}", "ttft_mean_ms", _TTFT_WEIGHT),
    ]


def calibrate(
    measurements: Sequence[Measurement],
) -> tuple[Calibration, list[Figure], list[Figure]]:
    """The calibration, and each measured figure as predicted without it and with it."""
    specs = [one.spec for one in measurements]
    subjects = {(s.model, weights_of(s), s.device, s.resolved_backend) for s in specs}
    if len(subjects) > 1:
        named = " and ".join(f"{m} ({w}) on {d} with {b}" for m, w, d, b in sorted(subjects))
        raise BadInput(f"one calibration is for one model on one device and engine, not {named}")
    layouts = [_SimulatedLayout(measurement) for measurement in measurements]

    def figures(correction: Correction) -> list[Figure]:
        found = in_parallel(lambda layout: list(layout.figures(correction)), layouts)
        return [figure for of_one in found for figure in of_one]

    def errors(unknowns: Floats) -> Floats:
        return np.array([one.weight * one.log_error for one in figures(_correction(unknowns))])

    before = figures(Correction())
    if not before:
        raise BadInput(f"{measurements[0].source} has no latency or rate to learn from")
    has_both_kinds = len({bool(one.layout.prefill) for one in measurements}) == 2
    steps = _SLOPE_STEP / _SPREADS.max(axis=0)
    correction = _correction(least_error(errors, steps[: 2 + has_both_kinds]))
    after = figures(correction)
    ((model, weights, device, backend),) = subjects
    calibration = Calibration(
        basis="emulated" if any(one.is_emulated for one in measurements) else "measured",
        model=model,
        weights=weights,
        device=device,
        backend=backend,
        correction=correction,
        num_runs=sum(len(one.points) for one in measurements),
        error_before=_mean_error(before),
        error_after=_mean_error(after),
    )
    return calibration, before, after


def least_error(errors: Callable[[Floats], Floats], steps: Floats) -> Floats:
    """An outlier cannot drag the unknowns far, and without evidence they stay near zero."""

    def residuals(unknowns: Floats) -> Floats:
        return np.append(errors(unknowns), math.sqrt(_OUTLIER * _NOISE) * unknowns)

    found = least_squares(
        residuals,
        0 * steps,
        jac=lambda unknowns: approx_fprime(unknowns, residuals, steps),
        loss="soft_l1",
        f_scale=_OUTLIER,
        xtol=2e-3,
        max_nfev=25,
    )
    return np.asarray(found.x)


def _correction(unknowns: Floats) -> Correction:
    most = math.log(_MOST_FACTOR)
    logs = np.clip(_SPREADS[:, : len(unknowns)] @ unknowns, -most, most)
    step, work, split = np.exp(logs).round(4).tolist()
    return Correction(step_factor=step, work_factor=work, split_factor=split)


def _mean_error(figures: Sequence[Figure]) -> float:
    sizes = [abs(figure.log_error) for figure in figures]
    return round(math.expm1(np.average(sizes, weights=[figure.weight for figure in figures])), 4)
