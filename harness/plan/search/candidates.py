"""Every layout of a machine."""

from collections.abc import Iterator, Sequence
from typing import Literal

from deploy.backends import backend_of
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.spec import Spec
from splitserve.config.stock_settings import routes_hybrids
from splitserve.config.worker_shape import WorkerShape

Kind = Literal["aggregated", "split", "hybrid"]
KINDS: tuple[Kind, ...] = ("aggregated", "split", "hybrid")  # from the simplest to run
Family = tuple[tuple[Role, str], ...]


def kind_of(layout: Layout) -> Kind:
    return "aggregated" if layout.prefill is None else "hybrid" if layout.is_hybrid else "split"


def by_kind(layouts: Sequence[Layout]) -> list[list[Layout]]:
    """The kind that is dearest to simulate first, so that the cores finish together."""
    kinds = ([layout for layout in layouts if kind_of(layout) == kind] for kind in reversed(KINDS))
    return [kind for kind in kinds if kind]


def family_of(layout: Layout) -> Family:
    """What layouts share that have the same workers in other numbers."""
    return tuple((pool.role, pool.suffix) for pool in layout.pools)


def complexity(layout: Layout) -> tuple[int, int]:
    """Lower is simpler to run."""
    return KINDS.index(kind_of(layout)), max(pool.devices_per_worker for pool in layout.pools)


def can_run(spec: Spec, layout: Layout) -> bool:
    """Whether the spec's engine and router can."""
    needs_our_router = layout.is_hybrid and not routes_hybrids(spec)
    return not needs_our_router and backend_of(spec).layout_refusal(spec, layout) is None


def layouts_of(spec: Spec, num_devices: int, workers: Sequence[WorkerShape]) -> list[Layout]:
    """Those that can run, and that leave too few devices idle to make one more worker."""
    return [layout for layout in _filling(num_devices, workers) if can_run(spec, layout)]


def _filling(num_devices: int, workers: Sequence[WorkerShape]) -> Iterator[Layout]:
    smallest = min((worker.num_devices for worker in workers), default=0)
    for worker in workers:
        count, idle = divmod(num_devices, worker.num_devices)
        if count and idle < smallest:
            yield Layout(None, Pool.of(Role.AGGREGATED, count, worker))
    for role in (Role.DECODE, Role.AGGREGATED):
        for prefill in workers:
            for worker in workers:
                for count in range(
                    1, (num_devices - worker.num_devices) // prefill.num_devices + 1
                ):
                    rest, idle = divmod(
                        num_devices - count * prefill.num_devices, worker.num_devices
                    )
                    if idle < smallest:
                        yield Layout(
                            Pool.of(Role.PREFILL, count, prefill), Pool.of(role, rest, worker)
                        )


def neighbours(layout: Layout, among: Sequence[Layout]) -> list[Layout]:
    """Layouts of its family: the nearest, and some further off."""
    if layout.prefill is None:
        return []
    family = family_of(layout)
    alike = [other for other in among if family_of(other) == family]
    alike.sort(key=lambda other: other.pools[0].count)
    place = alike.index(layout)
    moves = (3, -3, 1, -1) if len(alike) > 12 else (1, -1)
    return [alike[place + move] for move in moves if 0 <= place + move < len(alike)]
