"""Which layouts a sweep measures, in which order, and with which settings."""

from dataclasses import dataclass

from deploy.backends import backend_of
from harness.gpus import device_count
from harness.mlperf.progress import Say
from harness.plan.api import plan, plan_layout
from harness.results import LayoutResult, LoadPoint, Results
from harness.sweep.deployment import deployment_of
from harness.sweep.store import Settings
from harness.workload.workload import Workload
from splitserve.config.deployment import Deployment
from splitserve.config.layout import Layout, Pool, Role, parse_layout
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import Spec
from splitserve.errors import BadInput


@dataclass(frozen=True)
class Candidate:
    layout: str
    deployment: Deployment | None
    predicted: LoadPoint | None = None
    tuned: bool | None = None  # None where nothing was planned
    refusal: str = ""  # why there is no deployment


def candidates(
    spec: Spec, workload: Workload, say: Say | None = None
) -> tuple[list[Candidate], Results | None]:
    """The plan's order, but with the best aggregated layout no later than second."""
    named = list(dict.fromkeys(str(parse_layout(text)) for text in spec.layouts))
    try:
        planned = plan(spec, workload, with_map=spec.device != "cpu", say=say)
    except UnsupportedModel:
        if not backend_of(spec).serves_unplanned_models:
            raise
        layouts = named or [str(each) for each in _plain_layouts(device_count(spec))]
        return _resolved(spec, workload, dict.fromkeys(layouts)), None
    rows: dict[str, LayoutResult | None] = {row.layout: row for row in planned.layouts}
    if named:
        rows = {name: rows.get(name) for name in (*rows, *named) if name in named}
    if not rows:
        raise BadInput(" ".join((planned.verdict, *planned.notes)))
    found = _resolved(spec, workload, rows)
    aggregated = [each for each in found if not parse_layout(each.layout).prefill]
    if aggregated and found.index(aggregated[0]) > 1:
        found.remove(aggregated[0])
        found.insert(1, aggregated[0])
    return found, planned


def settings_of(candidate: Candidate, spec: Spec, workload: Workload) -> Settings:
    """What to measure with. A plan tunes only its leading layouts, so another is tuned now."""
    assert candidate.deployment
    if candidate.tuned is False:
        planned = plan_layout(spec, parse_layout(candidate.layout), workload)
        if row := planned.row:
            return Settings(groups=planned.groups, tuned=row.tuned, predicted=_as_point(row))
    groups = candidate.deployment.groups
    return Settings(groups=groups, tuned=candidate.tuned, predicted=candidate.predicted)


def _resolved(
    spec: Spec, workload: Workload, rows: dict[str, LayoutResult | None]
) -> list[Candidate]:
    """A layout that is refused gets a row that says why. If all are refused, that is bad input."""
    found = []
    for name, row in rows.items():
        try:
            deployment = deployment_of(
                spec, parse_layout(name), workload, (row and row.groups) or None
            )
        except BadInput as error:
            found.append(Candidate(name, None, refusal=str(error)))
        else:
            found.append(Candidate(name, deployment, _as_point(row), row.tuned if row else None))
    if not any(each.deployment for each in found):
        raise BadInput(found[0].refusal)
    return found


def _as_point(row: LayoutResult | None) -> LoadPoint | None:
    if row is None or not row.qps:
        return None
    return LoadPoint(**{name: getattr(row, name) for name in LoadPoint.__struct_fields__})


def _plain_layouts(num_devices: int) -> list[Layout]:
    """With no plan to go by: one device a worker, and the usual shares of prefill first."""
    counts = sorted(range(1, num_devices), key=lambda count: abs(count - num_devices / 3))
    return [
        Layout(None, Pool(Role.AGGREGATED, num_devices)),
        *(Layout(Pool(Role.PREFILL, n), Pool(Role.DECODE, num_devices - n)) for n in counts),
    ]
