"""What the sweep writes, and prints."""

import msgspec

from benchmarks.gpu_check.command import heading
from benchmarks.gpu_sweep.gpu import Gpu
from harness.results import LoadPoint
from splitserve.config.deployment import Basis, Bounds, WorkerGroup


class Point(LoadPoint, frozen=True, kw_only=True):
    basis: Basis

    @staticmethod
    def of(point: LoadPoint, basis: Basis) -> "Point":
        figures = {name: getattr(point, name) for name in LoadPoint.__struct_fields__}
        return Point(basis=basis, **figures)


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """One trial, and the simulator's run of the same queries at the same rate."""

    outcome: str
    reason: str
    notes: tuple[str, ...]
    found: Point | None  # None if requests failed
    predicted: Point


class LayoutReport(msgspec.Struct, kw_only=True):
    layout: str
    bounds: Bounds
    ending: str = "not run"
    fits: bool = True
    groups: tuple[WorkerGroup, ...] = ()  # the planner's settings, which it ran with
    planned_limit: Point | None = None  # of a layout whose limit is searched for
    trials: list[Comparison] = []
    log_tails: list[str] = []  # after a failure

    @property
    def best(self) -> Point | None:
        valid = (each.found for each in self.trials if each.found and each.found.valid)
        return max(valid, key=lambda point: point.qps, default=None)

    def to_lines(self) -> list[str]:
        bounds = self.bounds
        lines = [
            f"{self.layout}, with p{bounds.percentile:g} TTFT within {bounds.ttft_ms:g} ms and "
            f"TPOT within {bounds.tpot_ms:g} ms: {self.ending}."
        ]
        lines += [
            f"The {group.pool.role} worker has {group.engine.num_blocks:,} KV blocks, and steps of "
            f"up to {group.engine.max_batch_size:,} requests and {group.engine.max_num_tokens:,} "
            "tokens."
            for group in self.groups
        ]
        if limit := self.planned_limit:
            lines.append(f"Best valid rate, predicted: {_rate(limit)}.")
            if best := self.best:
                share = f"{best.qps / limit.qps:.0%} of the plan's rate"
                lines.append(f"Best valid rate, {best.basis}: {_rate(best)}; {share}.")
                rates = (each.predicted.qps for each in self.trials)
                above = min((qps for qps in rates if qps > best.qps), default=None)
                lines.append(
                    f"The next rate up, {above:.4g}, was not valid."
                    if above
                    else "No higher rate was tried, so the limit may be higher."
                )
        if self.trials:
            lines += [
                "",
                "| Queries/s | Basis | Outcome | Tokens/s | TTFT median, ms | TTFT p99, ms "
                "| TPOT median, ms | TPOT p99, ms | Hand-off, ms |",
                "|---|---|---|---|---|---|---|---|---|",
            ]
        for trial in self.trials:
            if trial.found:
                lines.append(_row(trial.found, trial.outcome))
            lines.append(_row(trial.predicted, "valid" if trial.predicted.valid else "not valid"))
        if missed := [trial for trial in self.trials if trial.outcome != "valid"]:
            lines += ["", *(f"At {each.predicted.qps:.4g}: {each.reason}" for each in missed)]
        return lines + list(dict.fromkeys(note for each in self.trials for note in each.notes))


class Results(msgspec.Struct, kw_only=True):
    format: int = 1
    gpu: Gpu | None = None
    versions: dict[str, str]
    notes: list[str] = []
    layouts: list[LayoutReport] = []
    measured_s: dict[str, float] = {}  # how long each part of the run took
    error: str | None = None  # what ended the run early

    @property
    def succeeded(self) -> bool:
        """Every layout that fits has a valid trial."""
        fitting = [each for each in self.layouts if each.fits]
        return bool(fitting) and all(each.best for each in fitting)

    def to_text(self) -> str:
        lines = [heading(self.gpu.name if self.gpu else None, self.versions), *self.notes]
        for layout in self.layouts:
            lines += ["", *layout.to_lines()]
        times = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in self.measured_s.items())
        lines += ["", f"Time: {times}."]
        return "\n".join(lines + ([f"It ended early: {self.error}."] if self.error else []))


def _rate(point: Point) -> str:
    return f"{point.qps:.4g} queries/s, {point.tokens_per_s:,.0f} tokens/s"


def _row(point: Point, outcome: str) -> str:
    figures = (
        *(point.tokens_per_s, point.ttft_median_ms, point.ttft_p99_ms),
        *(point.tpot_median_ms, point.tpot_p99_ms, point.stages and point.stages.handoff_ms),
    )
    cells = " | ".join(f"{figure:,.1f}" if figure else "-" for figure in figures)
    return f"| {point.qps:.4g} | {point.basis} | {outcome} | {cells} |"
