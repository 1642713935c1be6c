"""From a question to a plan's results."""

from collections.abc import Sequence

from msgspec import structs

from harness.mlperf import rules
from harness.plan.costs.calibration import calibration_notes
from harness.plan.costs.machines import machine_for
from harness.plan.costs.steady import steady_qps
from harness.plan.explain import advice
from harness.plan.explain.limits import limited_by, state_at
from harness.plan.explain.verdict import published_for, verdict, verdict_at
from harness.plan.explain.winner_map import winner_map
from harness.plan.parallel import in_parallel
from harness.plan.search.candidates import layouts_of
from harness.plan.search.layout_search import Search
from harness.plan.search.runs import Runs
from harness.plan.search.settings import DoesNotFit, Sizer
from harness.results import LayoutResult, LoadPoint, Results
from harness.workload.workload import Workload
from splitserve.config.layout import Layout, Pool, Role, parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

MAX_DEVICES = 72
_CURVE_LOADS = (0.3, 0.6, 0.9)
_UNSUSTAINED = 1.1


def make_plan(
    spec: Spec, workload: Workload, num_devices: int, qps: float | None, with_map: bool
) -> Results:
    asked = _asked_layouts(spec, num_devices)
    _check_run(spec, qps)
    machine = machine_for(spec)
    runs, sizer = Runs(spec, workload), Sizer(spec, machine, workload)
    search = Search(runs, sizer)
    hybrids = spec.router != "dynamo"
    wanted = asked or list(layouts_of(num_devices, sizer.fitting_tps(), hybrids=hybrids))
    misfits = _misfits(sizer, asked or ([] if wanted else [_widest(sizer, num_devices)]))
    fitting = [layout for layout in wanted if layout not in misfits]
    if fitting:
        (search.try_each if asked else search.try_best)(fitting)

    if qps is None:
        ranked = _close_marked(
            in_parallel(lambda layout: _at_best(search, layout), search.ranked()), sizer
        )
    else:
        ranked = in_parallel(lambda layout: _at_rate(search, layout, qps), search.ranked())
        ranked.sort(key=lambda result: (not result.valid, runs.pressure(result)))
    ranked += [_failed(layout, reason) for layout, reason in misfits.items()]

    notes = [*workload.notes, *machine.notes(), *calibration_notes(spec)]
    notes += _method_notes(search, len(fitting), qps)
    if misfits:
        notes = [*advice.roomier_machines(spec, workload, num_devices), *notes]
    if fitting and not (first := search.rates[nearest := search.ranked()[0]]).qps:
        notes = [*advice.looser_bounds(runs, sizer, nearest, runs.point(first.run)), *notes]
    maps = with_map and fitting and not runs.is_offline
    return Results(
        basis="predicted",
        best=ranked[0].layout if ranked[0].valid else None,
        verdict=verdict(ranked, machine.error) if qps is None else verdict_at(ranked, qps),
        layouts=tuple(ranked),
        spec=structs.replace(spec, devices=num_devices, workload=spec.workload or workload.name),
        bounds=runs.bounds,
        notes=tuple(notes),
        published=published_for(spec, workload, num_devices),
        winner_map=winner_map(spec, machine, workload, num_devices) if maps else (),
    )


def _asked_layouts(spec: Spec, num_devices: int) -> list[Layout]:
    layouts = list(dict.fromkeys(map(parse_layout, spec.layouts)))
    needed = max((layout.num_devices for layout in layouts), default=num_devices)
    if needed > MAX_DEVICES:
        raise BadInput(
            f"a plan is for at most {MAX_DEVICES} devices, not {needed}: plan a part of the "
            "machine with --devices, and multiply"
        )
    for layout in layouts:
        if layout.num_devices > num_devices and not spec.oversubscribe:
            raise BadInput(
                f"layout {layout} needs {layout.num_devices} devices, and there are {num_devices}: "
                "raise --devices, or let workers share them with --oversubscribe"
            )
    return layouts


def _check_run(spec: Spec, qps: float | None) -> None:
    if qps is not None and spec.scenario == "offline":
        raise BadInput("Offline sends every query at once, so it takes no --qps")
    if qps is not None and not 1e-3 <= qps <= 1e6:
        raise BadInput(f"--qps {qps:g}: give a rate from 0.001 to 1,000,000 queries a second")
    needed = rules.min_queries(0, spec.percentile)
    too_few = spec.min_queries and spec.min_queries < needed and not spec.min_duration_s
    if too_few and spec.scenario != "offline":
        raise BadInput(
            f"no run of {spec.min_queries} queries can be valid at p{spec.percentile:g}: "
            f"raise --min-queries to {needed}, or lower --percentile"
        )


def _widest(sizer: Sizer, num_devices: int) -> Layout:
    tp = max(tp for tp in sizer.machine.tp_sizes() if tp <= num_devices)
    return Layout(None, Pool(Role.AGGREGATED, num_devices // tp, tp))


def _misfits(sizer: Sizer, layouts: Sequence[Layout]) -> dict[Layout, str]:
    found = {}
    for layout in layouts:
        try:
            sizer.groups(layout)
        except DoesNotFit as error:
            found[layout] = str(error)
    return found


def _failed(layout: Layout, reason: str) -> LayoutResult:
    return LayoutResult(
        layout=str(layout),
        basis="predicted",
        valid=False,
        qps=0.0,
        tokens_per_s=0.0,
        limited_by=reason,
        error=reason,
    )


def _at_best(search: Search, layout: Layout) -> LayoutResult:
    runs, rate = search.runs, search.rates[layout]
    point = runs.point(rate.run)
    lighter = []
    if layout in search.finalists and rate.qps and not runs.is_offline:
        lighter = [runs.run(rate.groups, load * rate.qps, short=True) for load in _CURVE_LOADS]
    points = (*map(runs.point, lighter), point)
    return _result(search, layout, points, limited_by(runs, rate, point))


def _at_rate(search: Search, layout: Layout, qps: float) -> LayoutResult:
    runs = search.runs
    run = runs.run(search.rates[layout].groups, qps, short=layout not in search.finalists)
    point = runs.point(run)
    return _result(search, layout, (point,), state_at(runs, run, point))


def _result(
    search: Search, layout: Layout, points: tuple[LoadPoint, ...], words: str
) -> LayoutResult:
    spec, point = search.runs.spec, points[-1]
    per_device = point.tokens_per_s / layout.num_devices
    limit_qps = layout.num_devices * search.sizer.machine.limit_qps(search.runs.shape)
    limit = limit_qps * (search.runs.shape.decodes + 1)
    cost = spec.price * 1e6 / (3600 * per_device) if spec.price and point.valid else None
    return LayoutResult(
        **structs.asdict(point),
        layout=str(layout),
        basis="predicted",
        limited_by=words,
        groups=search.rates[layout].groups,
        points=points,
        tokens_per_s_per_device=per_device if point.valid else None,
        cost_per_million_tokens=cost,
        share_of_limit=point.tokens_per_s / limit if point.valid else None,
    )


def _close_marked(ranked: list[LayoutResult], sizer: Sizer) -> list[LayoutResult]:
    least = (1 - sizer.machine.error) * ranked[0].tokens_per_s if ranked else 0.0
    return ranked[:1] + [
        structs.replace(result, too_close_to_call=result.valid and result.tokens_per_s >= least)
        for result in ranked[1:]
    ]


def _method_notes(search: Search, num_layouts: int, qps: float | None) -> list[str]:
    notes, spec, ranked = [], search.runs.spec, search.ranked()
    if len(ranked) > len(search.finalists):
        finalists = ", ".join(str(layout) for layout in ranked if layout in search.finalists)
        pruned = num_layouts - len(ranked)
        notes.append(
            f"Simulated at full length: {finalists}. Only the leaders of each kind are fully "
            "tuned; name a layout with --layout to tune it too."
            + f" Of {num_layouts} layouts, {pruned} were ruled out and are not listed."
            * bool(pruned)
        )
    if ranked and qps is None and (best := search.rates[ranked[0]]).qps:
        if best.run.is_cut:
            notes.append(
                f"Runs were cut to {len(best.run.queries.arrivals_ms):,} queries, "
                f"of the {best.run.full_length:,} that the rules demand."
            )
        sustained = steady_qps(best.groups, search.runs.shape)
        if best.qps > _UNSUSTAINED * sustained:
            notes.append(
                f"The run ends before its queue has grown: {ranked[0]} can keep up only about "
                f"{sustained:.3g} queries/s. Raise --min-duration-s to see that."
            )
    if spec.router == "dynamo":
        notes.append("The plan assumes splitserve's routing; Dynamo's stock router may do worse.")
    if spec.oversubscribe and spec.device != "cpu":
        notes.append("Workers that share a GPU are predicted as if each had its own.")
    if spec.backend == "embedded" and spec.device != "cpu":
        notes.append("GPU costs are TensorRT-LLM's; the embedded engine is much slower.")
    return notes
