"""How many tokens a streamed chunk holds. A router pays for each chunk, not for each token."""

import math

from msgspec import structs

from splitserve.config.deployment import WorkerGroup
from splitserve.config.spec import Spec

MOST_CHUNKS_PER_S = 1000  # about a quarter of a core in the router, and as much in the frontend
LONGEST_INTERVAL = 50  # beyond it an answer is hardly streamed, and more routers are the remedy


def with_stream_interval(
    spec: Spec, groups: tuple[WorkerGroup, ...], tokens_per_s: float
) -> tuple[WorkerGroup, ...]:
    """The user's interval; else the shortest at which one router relays all replicas' tokens."""
    if spec.stream_interval or spec.device == "cpu":
        return groups
    needed = math.ceil(tokens_per_s * spec.replicas / MOST_CHUNKS_PER_S)
    interval = min(max(needed, 1), LONGEST_INTERVAL)
    return tuple(
        structs.replace(group, engine=structs.replace(group.engine, stream_interval=interval))
        for group in groups
    )
