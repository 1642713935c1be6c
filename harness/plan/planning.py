"""From a question to a plan's results."""

from collections.abc import Sequence

from msgspec import structs

from harness.plan.answers import (
    Answer,
    best_rate_answer,
    closed_loop_answer,
    given_rate_answer,
    results_of,
)
from harness.plan.checks import check_load, check_settings, named_layouts
from harness.plan.costs.machines import machine_for
from harness.plan.explain.cache_effect import has_hits, without_cache
from harness.plan.explain.nearest_bounds import nearest_bounds
from harness.plan.explain.nearest_fit import roomier_machines, smallest_worker_words
from harness.plan.explain.notes import search_notes
from harness.plan.explain.winner_map import winner_map
from harness.plan.progress import Progress
from harness.plan.rows import failed_row
from harness.plan.search.candidates import can_run, layouts_of
from harness.plan.search.closed_loop import ClosedLoopSearch
from harness.plan.search.kv_pool import DoesNotFit
from harness.plan.search.layout_search import LayoutSearch
from harness.plan.search.runs import Runs
from harness.plan.search.settings import Sizer
from harness.results import Results
from harness.workload.workload import Workload
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.spec import Spec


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
    elif spec.concurrency:
        loop = ClosedLoopSearch(runs, sizer, spec.concurrency, progress)
        (loop.try_each if named else loop.try_best)(layouts)
        progress.stage = "simulating the ranges, and other concurrencies"
        answer = closed_loop_answer(loop, are_named=bool(named))
    else:
        search = LayoutSearch(runs, sizer, progress)
        (search.try_each if named else search.try_best)(layouts)
        progress.stage = (
            "simulating lighter loads" if qps is None else f"simulating {qps:g} queries/s"
        )
        answer = best_rate_answer(search) if qps is None else given_rate_answer(search, qps)
        if not any(rate.qps for rate in search.rates.values()):
            progress.stage = "finding the nearest bounds that work"
            answer.advice = nearest_bounds(runs, sizer, layouts)
        if with_map and not runs.is_offline:
            headline = answer.rows if qps is None else best_rate_answer(search).rows
            answer.winner_map = winner_map(search, headline, named, num_devices, progress)

    if answer.has_best and has_hits(answer.rows[0]) and len(layouts) > 1 and qps is None:
        answer.without_cache = without_cache(runs, machine, layouts, answer.rows, progress)
    if misfits:
        answer.advice += roomier_machines(spec, workload, num_devices)
    answer.notes[:0] = search_notes(answer.rows, len(layouts))
    answer.rows += [failed_row(layout, reason) for layout, reason in misfits.items()]
    return results_of(answer, structs.replace(spec, devices=num_devices), machine, workload)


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
