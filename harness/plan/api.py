"""What the rest of the harness asks of the planner. numba is loaded only to simulate."""

from dataclasses import dataclass, replace

from msgspec import structs

from deploy.backends import backend_of
from harness.gpus import device_count, with_gpus
from harness.mlperf.progress import Say, to_stderr
from harness.mlperf.rules import OFFICIAL_DURATION_S
from harness.plan.from_spec.context_limit import context_notes
from harness.plan.from_spec.questions import load_of, question_of
from harness.plan.from_spec.unplanned import unplanned_groups
from harness.plan.loads.sessions import Sessions
from harness.plan.planning import make_plan
from harness.plan.progress import reported
from harness.plan.settings.chooser import EngineSettingsChooser
from harness.results import LayoutResult, LoadPoint, Results
from harness.workload.workload import Workload
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Layout
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

# Nothing else runs while an Offline run's last answers trickle out, so submitters make it long.
OFFLINE_DURATION_S = 2400.0


@dataclass(frozen=True)
class PlannedLayout:
    groups: tuple[WorkerGroup, ...]
    row: LayoutResult | None = None  # None where nothing was simulated: the groups are untuned
    notes: tuple[str, ...] = ()  # what the user should know of these settings


def with_usual_length(spec: Spec) -> Spec:
    """A short run overstates Server and understates Offline, so GPUs get MLPerf's lengths."""
    if spec.device == "cpu" or spec.min_duration_s or spec.min_queries or spec.concurrency:
        return spec
    duration_s = OFFLINE_DURATION_S if spec.scenario == "offline" else OFFICIAL_DURATION_S
    return structs.replace(spec, min_duration_s=duration_s)


def groups_for(spec: Spec, layout: Layout, workload: Workload | None) -> tuple[WorkerGroup, ...]:
    """Untuned settings and costs, with no simulation. A CPU is profiled the first time."""
    spec = with_gpus(spec, [layout])
    try:
        return EngineSettingsChooser(question_of(spec, workload)).groups(layout)
    except UnsupportedModel:
        if not backend_of(spec).serves_unplanned_models:
            raise
        return unplanned_groups(spec, layout, workload)


def plan(
    spec: Spec,
    workload: Workload,
    *,
    qps: float | None = None,
    with_map: bool = False,
    say: Say | None = None,
) -> Results:
    """The spec's layouts, or else all, best first: each at its best valid rate, or at `qps`.

    With the spec's `concurrency` or `sessions`, each under that load. `say` hears of long work.
    """
    with reported(say) as progress:
        return make_plan(with_usual_length(with_gpus(spec)), workload, qps, with_map, progress)


def plan_layout(
    spec: Spec, layout: Layout, workload: Workload | None = None, say: Say | None = to_stderr
) -> PlannedLayout:
    """The settings and the row that `splitserve plan --layout` gives, for whatever deploys them.

    `workload` saves loading the spec's again. Whether the machine has the layout's devices is the
    caller's to check. Raises BadInput for a layout that cannot run, or a workload that the user
    named and that cannot be read or held.
    """
    spec = with_gpus(spec, [layout])
    planned = _settings_of(spec, layout, workload, say)
    return replace(planned, notes=(*planned.notes, *context_notes(spec, planned.groups)))


def _settings_of(
    spec: Spec, layout: Layout, workload: Workload | None, say: Say | None
) -> PlannedLayout:
    from harness.workload.load import load_workload

    if workload is None and spec.workload:
        workload = load_workload(spec)
    backend_of(spec).check_layout(spec, layout)
    untuned = groups_for(spec, layout, workload)
    if any(group.costs is None for group in untuned):
        note = f"{spec.model} cannot be planned, so {layout} has default settings"
        return PlannedLayout(untuned, notes=(note,))
    if workload is None and spec.device == "cpu" and not (spec.has_bounds or spec.concurrency):
        return PlannedLayout(untuned)  # nothing to tune for, and a small model should start at once
    devices = device_count(spec)
    if not spec.oversubscribe:
        devices = max(devices, layout.num_devices)
    named = structs.replace(spec, layouts=(str(layout),), devices=devices)
    try:
        [row] = plan(named, workload or load_workload(spec), say=say).layouts
        if row.error:
            raise BadInput(row.error)
    except BadInput as error:
        note = f"{layout} has default settings, since it cannot be planned: {error}"
        return PlannedLayout(untuned, notes=(note,))
    return PlannedLayout(row.groups, row)


def predict(
    spec: Spec, groups: tuple[WorkerGroup, ...], workload: Workload, qps: float
) -> LoadPoint:
    """One run of workers that have costs. In Offline, `qps` is the rate expected.

    Of a trace, it replays as much as a live trial at that rate would. Of sessions, it has
    the spec's `sessions`, or else as many as send that rate.
    """
    load = load_of(structs.replace(spec, concurrency=None), workload, whole_trace=False)
    if isinstance(load, Sessions):
        qps = load.amount_of(spec.sessions) if spec.sessions else load.amount_sending(groups, qps)
    return load.point(load.run(groups, qps))
