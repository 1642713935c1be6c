"""From a spec to a plan's results."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import structs

from harness.gpus import device_count, device_counts
from harness.mlperf.rules import check_sessions
from harness.models import with_prefix_caching
from harness.plan.explain import verdict
from harness.plan.explain.cache_effect import cache_sentences, has_hits, without_cache
from harness.plan.explain.eviction import host_memory_sentences
from harness.plan.explain.nearest_bounds import nearest_bounds
from harness.plan.explain.notes import run_notes, search_notes
from harness.plan.explain.ranking import best_first, contenders
from harness.plan.explain.winner_map import winner_map
from harness.plan.from_spec.checks import check_load, check_settings, named_layouts
from harness.plan.from_spec.context_limit import context_notes
from harness.plan.from_spec.nearest_fit import roomier_machines, smallest_worker_words
from harness.plan.from_spec.notes import assumption_notes, published_for
from harness.plan.from_spec.questions import question_of
from harness.plan.from_spec.streaming import streaming_for
from harness.plan.loads.sessions import Sessions
from harness.plan.progress import Progress, in_parallel
from harness.plan.question import Question
from harness.plan.rows import failed_row, row_at_most_load, row_at_rate
from harness.plan.search.candidates import KINDS, Candidates, kind_of
from harness.plan.search.most_load import ranked, try_all
from harness.plan.search.trials import Trials
from harness.results import LayoutResult, MapCell, Results, WithoutCache
from harness.workload.workload import Workload
from splitserve.config.layout import Layout, Pool, Role, parse_layout
from splitserve.config.spec import Spec

_NUM_CURVES = 4  # of the leaders, beside the best of each kind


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
    on_host_memory: list[str] = field(default_factory=list)


def make_plan(
    spec: Spec,
    workload: Workload,
    qps: float | None,
    with_map: bool,
    progress: Progress,
) -> Results:
    named, counts = named_layouts(spec), [*device_counts(spec).values()]
    check_load(spec, qps)
    check_sessions(spec, workload)
    question = question_of(spec, workload)
    check_settings(spec)

    def candidates_of(trials: Trials) -> Candidates:
        if named:
            return Candidates.of(question, [each for each in named if not trials.misfit(each)])
        return Candidates.filling(question, trials.chooser.fitting_shapes, counts)

    trials, at_most = Trials(question, progress), qps is None and not spec.sessions
    has_sessions = isinstance(question.load, Sessions)
    candidates = candidates_of(trials)
    shown = named or ([] if len(candidates) else [_widest(question, counts[0])])
    misfits = {
        layout: f"{reason}; {smallest_worker_words(spec, workload)}"
        for layout in shown
        if (reason := trials.misfit(layout))
    }
    if len(candidates):
        if named:
            in_parallel(trials.finish, candidates.layouts())
        else:
            try_all(trials, candidates)
        progress.stage = "simulating other loads"
        if at_most:
            answer = answer_at_most_load(trials, ranked(trials), spec.price, are_named=bool(named))
        else:
            answer = _answer_at_load(trials, spec, qps)
        if all(run.is_idle for run in trials.runs.values()):
            progress.stage = "finding the nearest bounds that work"
            answer.advice = nearest_bounds(trials, candidates)
        if with_map and question.load.yields_to_bounds and not has_sessions:
            own = answer if qps is None else answer_at_most_load(trials, ranked(trials), None)
            is_tight = spec.scenario == "interactive"
            answer.winner_map = winner_map(trials, own.rows, candidates_of, is_tight=is_tight)
    else:
        answer = Answer([], f"No layout can run: {next(iter(misfits.values()))}.")

    is_choice = answer.has_best and len(candidates) > 1 and at_most
    if is_choice and has_hits(answer.rows[0]) and not has_sessions:
        answer.without_cache = without_cache(trials, candidates, answer.rows)
    if answer.has_best and at_most:
        progress.stage, best = "trying sizes of host memory", answer.rows[0]
        run = trials.runs[parse_layout(best.layout)]
        answer.on_host_memory = host_memory_sentences(question, run, best)
    if misfits and not spec.gpus:
        answer.advice += roomier_machines(spec, workload, counts[0])
    answer.notes[:0] = search_notes(answer.rows, len(candidates))
    answer.rows += [failed_row(layout, reason) for layout, reason in misfits.items()]
    return results_of(answer, structs.replace(spec, devices=device_count(spec)), question)


def answer_at_most_load(
    trials: Trials, layouts: Sequence[Layout], price: float | None, *, are_named: bool = False
) -> Answer:
    """`layouts` are in order of their scores."""
    load, error = trials.load, trials.question.error
    finished = [each for each in layouts if each in trials.finished]
    leaders = [next((each for each in finished if kind_of(each) == kind), None) for kind in KINDS]
    with_curves = finished if are_named else [*finished[:_NUM_CURVES], *leaders]
    rows = in_parallel(
        lambda each: row_at_most_load(trials, each, price, with_curve=each in with_curves), layouts
    )
    num_counted = sum(load.counts(trials.runs[each]) for each in layouts)
    weighed, unit = [*map(_by_sessions, rows)], "sessions" if rows[0].sessions else "tokens/s"
    counted, rest = best_first(weighed[:num_counted], error), weighed[num_counted:]
    if not counted:
        return Answer(rows, verdict.none_valid(rest, unit))
    named = {row.layout: row for row in rows}
    rows = [
        structs.replace(named[row.layout], too_close_to_call=row.too_close_to_call)
        for row in (*counted, *rest)
    ]
    return Answer(
        rows,
        verdict.at_most_load(counted, rest, error, unit),
        has_best=True,
        contenders=contenders(counted),
        notes=run_notes(load, trials.runs[parse_layout(rows[0].layout)], rows[0]),
    )


def _by_sessions(row: LayoutResult) -> LayoutResult:
    """Rows are ranked by their tokens/s, so a row of sessions has their number in that place."""
    if not row.sessions:
        return row
    return structs.replace(
        row,
        tokens_per_s=row.sessions,
        tokens_per_s_low=row.sessions_low,
        tokens_per_s_high=row.sessions_high,
    )


def results_of(answer: Answer, spec: Spec, question: Question) -> Results:
    """`spec` has its number of devices."""
    workload = question.load.workload
    rows = tuple(
        structs.replace(row, groups=streaming_for(spec, row.groups).groups) if row.groups else row
        for row in answer.rows
    )
    on_cache = cache_sentences(rows[0], answer.without_cache) if answer.has_best else []
    return Results(
        basis="predicted",
        best=rows[0].layout if answer.has_best else None,
        verdict=" ".join((answer.verdict, *on_cache, *answer.on_host_memory)),
        layouts=rows,
        spec=structs.replace(with_prefix_caching(spec), workload=spec.workload or workload.name),
        bounds=question.load.bounds,
        notes=(
            *answer.advice,
            *assumption_notes(spec, question),
            *answer.notes,
            *(streaming_for(spec, rows[0].groups).notes if rows[0].groups else ()),
            *context_notes(spec, rows[0].groups),
        ),
        published=published_for(spec, workload),
        winner_map=answer.winner_map,
        contenders=answer.contenders,
        without_cache=answer.without_cache,
    )


def _answer_at_load(trials: Trials, spec: Spec, qps: float | None) -> Answer:
    """At the spec's `sessions`, or else at `qps`."""
    load = trials.load

    def row_of(layout: Layout) -> LayoutResult:
        amount = qps or 0.0
        if isinstance(load, Sessions) and spec.sessions:
            amount = load.amount_of(spec.sessions)
        elif isinstance(load, Sessions):
            amount = load.amount_sending(trials.runs[layout].groups, amount)
        return row_at_rate(trials, layout, spec.price, amount)

    rows = in_parallel(row_of, ranked(trials))
    # Of those that miss the bounds, the nearest is the one with the highest valid rate.
    rows.sort(key=lambda row: (not row.valid, max(trials.load.shares_of_bounds(row)) * row.valid))
    unit = "sessions" if spec.sessions else "queries/s"
    words = verdict.at_given_rate(rows, spec.sessions or qps or 0.0, unit)
    return Answer(rows, words, has_best=rows[0].valid)


def _widest(question: Question, num_devices: int) -> Layout:
    """The layout to show when the model fits none."""
    layouts = (
        Layout(None, question.pool(Role.AGGREGATED, num_devices // worker.num_devices, worker))
        for worker in question.machines[0].worker_shapes()
        if worker.num_devices <= num_devices
    )
    runnable, default = filter(question.can_run, layouts), Pool(Role.AGGREGATED, num_devices)
    return max(
        runnable, key=lambda each: each.decode.devices_per_worker, default=Layout(None, default)
    )
