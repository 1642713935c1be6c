"""Which queries of a simulated run were on time."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from harness.plan.simulator.queries import Queries
from splitserve.config.deployment import Bounds

if TYPE_CHECKING:
    from harness.plan.simulator.run import Outcome


def is_on_time(queries: Queries, outcome: "Outcome", bounds: Bounds) -> NDArray[np.bool_]:
    """Whether each query was served within both bounds."""
    most_ms = outcome.ttft_ms + bounds.tpot_ms * (queries.output_lens - 1)
    on_time: NDArray[np.bool_] = (outcome.ttft_ms <= bounds.ttft_ms) & (
        outcome.latency_ms <= most_ms
    )
    return on_time
