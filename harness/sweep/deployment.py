"""A layout as it is deployed for LoadGen."""

from msgspec import structs

from harness.resolve import resolve
from harness.workload.workload import Workload
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.layout import Layout
from splitserve.config.spec import Spec

Groups = tuple[WorkerGroup, ...] | None  # None leaves the settings to the planner

# With a chunk for every token, the frontend and the load generator would be what is measured.
_GPU_STREAM_INTERVAL = 50
_MOST_STREAMS = 16384  # each takes a local port


def deployment_of(spec: Spec, layout: Layout, workload: Workload, groups: Groups) -> Deployment:
    private = structs.replace(spec, host="127.0.0.1", port=0)
    deployment = resolve(private, layout, workload, groups=groups, benchmark=True)
    if spec.device == "cpu" or spec.stream_interval:
        return deployment
    batched = tuple(
        structs.replace(
            group, engine=structs.replace(group.engine, stream_interval=_GPU_STREAM_INTERVAL)
        )
        for group in deployment.groups
    )
    return structs.replace(deployment, groups=batched)


def streams_to_fill(deployment: Deployment) -> int:
    """Enough open requests that every batch is full, and has a queue behind it."""
    slots = sum(group.pool.count * group.engine.max_batch_size for group in deployment.groups)
    return min(2 * slots, _MOST_STREAMS)
