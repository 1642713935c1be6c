"""From a question to a plan's results."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import structs

from harness.plan.checks import check_load, check_settings, named_layouts
from harness.plan.costs.machines import machine_for
from harness.plan.explain.nearest_bounds import nearest_bounds
from harness.plan.explain.nearest_fit import roomier_machines, smallest_worker_words
from harness.plan.explain.notes import (
    assumption_notes,
    run_length_notes,
    search_notes,
    streaming_notes,
)
from harness.plan.explain.verdict import best_first, contenders, published_for, verdict, verdict_at
from harness.plan.explain.winner_map import winner_map
from harness.plan.parallel import in_parallel
from harness.plan.progress import Progress
from harness.plan.rows import failed_row, row_at_best_rate, row_at_rate
from harness.plan.search.candidates import can_run, layouts_of
from harness.plan.search.kv_pool import DoesNotFit
from harness.plan.search.layout_search import LayoutSearch
from harness.plan.search.runs import Runs
from harness.plan.search.settings import Sizer
from harness.results import LayoutResult, MapCell, Results
from harness.workload.workload import Workload
from splitserve.config.layout import Layout, Pool, Role, parse_layout
from splitserve.config.spec import Spec


@dataclass
class Answer:
    """What depends on the question: the best rate, latencies at one rate, or a closed loop."""

    rows: list[LayoutResult]  # best first
    verdict: str
    advice: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    contenders: tuple[str, ...] = ()
    winner_map: tuple[MapCell, ...] = ()


def make_plan(
    spec: Spec,
    workload: Workload,
    num_devices: int,
    qps: float | None,
    with_map: bool,
    progress: Progress,
) -> Results:
    named = named_layouts(spec, num_devices)
    check_load(spec, qps)
    machine = machine_for(spec)
    check_settings(spec)
    runs, sizer = Runs(spec, workload), Sizer(spec, machine, workload)
    wanted = named or layouts_of(spec, num_devices, sizer.fitting_shapes)
    misfits = _misfits(sizer, workload, named or ([] if wanted else [_widest(sizer, num_devices)]))
    layouts = [layout for layout in wanted if layout not in misfits]

    if not layouts:
        answer = Answer([], f"No layout can run: {next(iter(misfits.values()))}.")
    else:
        search = LayoutSearch(runs, sizer, progress)
        (search.try_each if named else search.try_best)(layouts)
        progress.stage = "writing up the layouts"
        answer = best_rate_answer(search) if qps is None else _given_rate_answer(search, qps)
        if not any(rate.qps for rate in search.rates.values()):
            progress.stage = "finding the nearest bounds that work"
            answer.advice = nearest_bounds(runs, sizer, layouts)
        if with_map and not runs.is_offline:
            headline = answer.rows if qps is None else best_rate_answer(search).rows
            answer.winner_map = winner_map(search, headline, named, num_devices, progress)
    if misfits:
        answer.advice += roomier_machines(spec, workload, num_devices)
    tuned = [row.layout for row in answer.rows if row.tuned]
    answer.notes[:0] = search_notes(len(layouts), len(answer.rows), tuned)
    answer.rows += [failed_row(layout, reason) for layout, reason in misfits.items()]
    return results_of(answer, runs, sizer, num_devices)


def results_of(answer: Answer, runs: Runs, sizer: Sizer, num_devices: int) -> Results:
    spec, workload = runs.spec, runs.workload
    return Results(
        basis="predicted",
        best=answer.rows[0].layout if answer.rows[0].valid else None,
        verdict=answer.verdict,
        layouts=tuple(answer.rows),
        spec=structs.replace(spec, devices=num_devices, workload=spec.workload or workload.name),
        bounds=runs.bounds,
        notes=(
            *answer.advice,
            *assumption_notes(spec, sizer.machine, workload),
            *answer.notes,
            *streaming_notes(spec, answer.rows[0]),
        ),
        published=published_for(spec, workload, num_devices),
        winner_map=answer.winner_map,
        contenders=answer.contenders,
    )


def best_rate_answer(search: LayoutSearch, layouts: Sequence[Layout] = ()) -> Answer:
    error = search.sizer.machine.error
    rows = in_parallel(lambda layout: row_at_best_rate(search, layout), layouts or search.ranked())
    rows = best_first(rows, error)
    best = parse_layout(rows[0].layout)
    notes = run_length_notes(search.runs, best, search.rates[best])
    return Answer(rows, verdict(rows, error), notes=notes, contenders=contenders(rows))


def _given_rate_answer(search: LayoutSearch, qps: float) -> Answer:
    rows = in_parallel(lambda layout: row_at_rate(search, layout, qps), search.ranked())
    rows.sort(key=lambda row: (not row.valid, search.runs.pressure(row)))
    return Answer(rows, verdict_at(rows, qps))


def _widest(sizer: Sizer, num_devices: int) -> Layout:
    """The layout to show when the model fits none."""
    layouts = (
        Layout(None, Pool.of(Role.AGGREGATED, num_devices // worker.num_devices, worker))
        for worker in sizer.machine.worker_shapes()
        if worker.num_devices <= num_devices
    )
    runnable = (layout for layout in layouts if can_run(sizer.spec, layout))
    default = Layout(None, Pool(Role.AGGREGATED, num_devices))
    return max(runnable, key=lambda layout: layout.decode.devices_per_worker, default=default)


def _misfits(sizer: Sizer, workload: Workload, layouts: Sequence[Layout]) -> dict[Layout, str]:
    found = {}
    for layout in layouts:
        try:
            sizer.groups(layout)
        except DoesNotFit as error:
            found[layout] = f"{error}; {smallest_worker_words(sizer.spec, workload)}"
    return found
