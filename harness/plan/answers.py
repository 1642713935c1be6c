"""The three questions that a plan answers: the best rate, one given rate, and a closed loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import structs

from harness.models import bounds_of, with_prefix_caching
from harness.plan.context_limit import context_notes
from harness.plan.costs.machines import Machine
from harness.plan.explain import verdict
from harness.plan.explain.cache_effect import cache_sentences
from harness.plan.explain.notes import (
    assumption_notes,
    early_turn_notes,
    run_length_notes,
    streaming_notes,
)
from harness.plan.explain.ranking import best_first, contenders
from harness.plan.parallel import in_parallel
from harness.plan.rows import closed_loop_row, row_at_best_rate, row_at_rate
from harness.plan.search.candidates import by_kind
from harness.plan.search.closed_loop import ClosedLoopSearch
from harness.plan.search.layout_search import LayoutSearch
from harness.plan.search.streaming import with_stream_interval
from harness.results import LayoutResult, MapCell, Results, WithoutCache
from harness.workload.workload import Workload
from splitserve.config.layout import Layout, parse_layout
from splitserve.config.spec import Spec

_NUM_CURVES = 4  # of a closed loop's leaders, beside the best of each kind


@dataclass
class Answer:
    rows: list[LayoutResult]  # best first
    verdict: str
    has_best: bool = False
    contenders: tuple[str, ...] = ()
    advice: list[str] = field(default_factory=list)  # goes before the other notes
    notes: list[str] = field(default_factory=list)
    winner_map: tuple[MapCell, ...] = ()
    without_cache: WithoutCache | None = None


def best_rate_answer(search: LayoutSearch, layouts: Sequence[Layout] = ()) -> Answer:
    rows = in_parallel(lambda layout: row_at_best_rate(search, layout), layouts or search.ranked())
    error = search.sizer.machine.error
    valid = best_first([row for row in rows if row.valid], error)
    rest = [row for row in rows if not row.valid]
    if not valid:
        return Answer(rest, verdict.none_valid(rest))
    best = parse_layout(valid[0].layout)
    return Answer(
        [*valid, *rest],
        verdict.at_best_rate(valid, rest, error),
        has_best=True,
        contenders=contenders(valid),
        notes=[
            *run_length_notes(search.runs, best, search.rates[best]),
            *early_turn_notes(search.runs, search.rates[best].run),
        ],
    )


def given_rate_answer(search: LayoutSearch, qps: float) -> Answer:
    rows = in_parallel(lambda layout: row_at_rate(search, layout, qps), search.ranked())
    # Of those that miss the bounds, the nearest is the one with the highest valid rate.
    rows.sort(key=lambda row: (not row.valid, search.runs.pressure(row) * row.valid))
    return Answer(rows, verdict.at_given_rate(rows, qps), has_best=rows[0].valid)


def closed_loop_answer(search: ClosedLoopSearch, are_named: bool) -> Answer:
    ranked, error = search.ranked(), search.sizer.machine.error
    leaders = {*ranked[:_NUM_CURVES], *(kind[0] for kind in by_kind(ranked))}
    rows = in_parallel(
        lambda layout: closed_loop_row(search, layout, are_named or layout in leaders), ranked
    )
    num_counted = sum(map(search.counts, ranked))
    peers, rest = best_first(rows[: num_counted or None], error), rows[num_counted or len(rows) :]
    return Answer(
        [*peers, *rest],
        verdict.in_closed_loop(peers, rest, error, bounds_count=search.bounds_count),
        has_best=num_counted > 0,
        contenders=contenders(peers),
        notes=early_turn_notes(search.runs, search.found[ranked[0]]),
    )


def results_of(answer: Answer, spec: Spec, machine: Machine, workload: Workload) -> Results:
    """`spec` has its number of devices."""
    assert spec.devices is not None
    rows = tuple(
        structs.replace(row, groups=with_stream_interval(spec, row.groups, row.tokens_per_s))
        for row in answer.rows
    )
    on_cache = cache_sentences(rows[0], answer.without_cache) if answer.has_best else []
    return Results(
        basis="predicted",
        best=rows[0].layout if answer.has_best else None,
        verdict=" ".join((answer.verdict, *on_cache)),
        layouts=rows,
        spec=structs.replace(with_prefix_caching(spec), workload=spec.workload or workload.name),
        bounds=bounds_of(spec),
        notes=(
            *answer.advice,
            *assumption_notes(spec, machine, workload),
            *answer.notes,
            *streaming_notes(spec, rows[0]),
            *context_notes(spec, rows[0].groups),
        ),
        published=verdict.published_for(spec, workload, spec.devices),
        winner_map=answer.winner_map,
        contenders=answer.contenders,
        without_cache=answer.without_cache,
    )
