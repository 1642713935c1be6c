"""The planner's errors against MLPerf's published results."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.planner_fit.mlperf_results import MlperfReplay
from harness.plan.api import plan
from harness.plan.costs.fitted import Constants, fitted
from harness.plan.progress import in_parallel
from harness.results import LoadPoint

_HEADER = (
    *("GPU", "Model", "Scenario", "Layout", "Published tokens/s", "Predicted", "GPU left out"),
    *("In sample", "Own settings", "Mean TPOT, ms", "Error", "Mean TTFT, ms", "Error"),
)


@dataclass(frozen=True)
class Comparison:
    replay: MlperfReplay
    tokens_per_s: float
    left_out_tokens_per_s: float  # with constants that were fitted without this GPU
    tuned_tokens_per_s: float  # with the planner's settings in place of the submitter's
    at_load: LoadPoint | None

    def errors(self) -> list[float | None]:
        row, at_load = self.replay.row, self.at_load
        pairs = (
            (self.tokens_per_s, row.best.tokens_per_s),
            (self.left_out_tokens_per_s, row.best.tokens_per_s),
            (self.tuned_tokens_per_s, row.best.tokens_per_s),
            (at_load.tpot_mean_ms if at_load else None, row.tpot_mean_ms),
            (at_load.ttft_mean_ms if at_load else None, row.ttft_mean_ms),
        )
        return [None if ours is None or not real else ours / real - 1 for ours, real in pairs]


def compare(replays: Sequence[MlperfReplay], left_out: Sequence[Constants]) -> list[Comparison]:
    """`left_out` has, for each replay, constants that were fitted without its GPU."""

    def one(index: int) -> Comparison:
        replay = replays[index]
        row, constants = replay.row, replay.constants_in(fitted().fit)
        tuned = plan(row.spec, replay.load.workload).layouts[0]
        return Comparison(
            replay,
            _tokens_per_s(replay, constants),
            _tokens_per_s(replay, left_out[index]),
            tuned.tokens_per_s if tuned.valid else 0.0,
            replay.at_published_load(constants) if row.qps else None,
        )

    return in_parallel(one, range(len(replays)))


def _tokens_per_s(replay: MlperfReplay, constants: Constants) -> float:
    point = replay.at_best_rate(constants)
    return point.tokens_per_s if point.valid else 0.0


def table(comparisons: Sequence[Comparison]) -> str:
    """Markdown. The splits follow the summary, which is of the aggregated runs."""
    splits = [one for one in comparisons if one.replay.row.layout.prefill]
    aggregated = [one for one in comparisons if not one.replay.row.layout.prefill]
    lines = [_HEADER, ("---",) * len(_HEADER), *map(_cells, aggregated)]
    lines += [*_summary(aggregated), *map(_cells, splits)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _cells(comparison: Comparison) -> tuple[str, ...]:
    row = comparison.replay.row
    rate, left_out, tuned, tpot, ttft = (
        "" if error is None else f"{error:+.1%}" for error in comparison.errors()
    )
    return (
        *(row.best.device, row.best.model, row.best.scenario.title(), str(row.layout)),
        *(f"{row.best.tokens_per_s:,.0f}", f"{comparison.tokens_per_s:,.0f}"),
        *(left_out, rate, tuned),
        *(f"{row.tpot_mean_ms:.1f}" if row.tpot_mean_ms else "", tpot),
        *(f"{row.ttft_mean_ms:.0f}" if row.ttft_mean_ms else "", ttft),
    )


def _summary(comparisons: Sequence[Comparison]) -> Iterator[tuple[str, ...]]:
    columns = zip(*(comparison.errors() for comparison in comparisons), strict=True)
    sizes = [[abs(error) for error in column if error is not None] for column in columns]
    for name, pick in (("Median", statistics.median), ("Worst", max)):
        rate, left_out, tuned, tpot, ttft = (f"**{pick(one):.1%}**" if one else "" for one in sizes)
        yield (f"**{name}**", *[""] * 5, left_out, rate, tuned, "", tpot, "", ttft)
