"""What the autoscaler is given, and all that it knows beside the router's counters."""

from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec import structs

from harness.autoscale.sample import Sample
from harness.plan.pools import Groups, generating
from splitserve.config.deployment import Bounds
from splitserve.config.layout import Layout, Role

_QUICKEST_TICK_S, _SLOWEST_TICK_S = 2.0, 15.0


class Counts(NamedTuple):
    """Workers in each pool."""

    prefill: int
    generating: int

    @classmethod
    def of(cls, layout: Layout) -> "Counts":
        return cls(layout.prefill.count if layout.prefill else 0, layout.decode.count)

    def on(self, groups: Groups) -> Groups:
        """With a prefill pool even where it is empty."""
        return tuple(
            structs.replace(group, pool=structs.replace(group.pool, count=count))
            for group, count in zip(groups, self[-len(groups) :], strict=True)
        )


class Autoscaling(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """Only the number of workers in each pool changes, so a running worker never has to restart."""

    format: int = 1
    groups: Groups  # their counts mean nothing
    bounds: Bounds
    sample: Sample
    least_devices: int
    most_devices: int
    start_s: float  # from asking for a worker until it serves
    delivery_ms: float = 0.0  # as in `Rate`

    @property
    def tick_s(self) -> float:
        """Between two readings of the counters."""
        return min(max(self.start_s / 4, _QUICKEST_TICK_S), _SLOWEST_TICK_S)

    @cached_property
    def fewest(self) -> Counts:
        """Aggregated workers can do without a prefill pool."""
        return Counts(int(generating(self.groups).pool.role is Role.DECODE), 1)

    @cached_property
    def sizes(self) -> Counts:
        """The devices of one worker of each pool, and 0 for a pool that there is not."""
        *first, last = (group.pool.devices_per_worker for group in self.groups)
        return Counts(sum(first), last)

    @property
    def max_seq_len(self) -> int:
        return min(group.engine.max_seq_len for group in self.groups)

    def num_devices(self, counts: Counts) -> int:
        sizes = self.sizes
        return counts.prefill * sizes.prefill + counts.generating * sizes.generating

    def running(self, counts: Counts) -> Groups:
        return tuple(group for group in counts.on(self.groups) if group.pool.count)

    def layout(self, counts: Counts) -> Layout:
        *first, last = (group.pool for group in counts.on(self.groups))
        return Layout(first[0] if counts.prefill else None, last)
