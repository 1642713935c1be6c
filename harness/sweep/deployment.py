"""A layout as it is deployed for LoadGen."""

from msgspec import structs

from harness.mlperf.rules import MAX_STREAMS
from harness.mlperf.verdict import Trial
from harness.plan.pools import generating, with_generating
from harness.resolve import resolve
from harness.workload.workload import Workload
from splitserve.config.deployment import Deployment, PlannedLoad, WorkerGroup
from splitserve.config.layout import Layout
from splitserve.config.spec import Spec

Groups = tuple[WorkerGroup, ...] | None  # None leaves the settings to the planner


def deployment_of(
    spec: Spec, layout: Layout, workload: Workload, groups: Groups, *, benchmark: bool = True
) -> Deployment:
    """One replica on a free loopback port. A benchmark sheds, restarts and recomputes nothing."""
    private = structs.replace(spec, host="127.0.0.1", port=0, replicas=1)
    return resolve(private, layout, workload, groups=groups, benchmark=benchmark)


def fitted_to(best: Trial, spec: Spec, groups: tuple[WorkerGroup, ...]) -> tuple[WorkerGroup, ...]:
    """The same workers, with the measured load in place of the planned one."""
    is_closed = best.concurrency or spec.scenario == "offline"
    measured = structs.replace(
        generating(groups).admission or PlannedLoad(),
        qps=best.qps,
        concurrency=(best.concurrency or best.peak_streams) if is_closed else 0,
        sessions=best.sessions or 0,
    )
    return with_generating(groups, admission=measured)


def streams_to_fill(deployment: Deployment) -> int:
    """Enough open requests that every batch is full, and has a queue behind it."""
    slots = sum(group.pool.count * group.engine.max_batch_size for group in deployment.groups)
    return min(2 * slots, MAX_STREAMS)
