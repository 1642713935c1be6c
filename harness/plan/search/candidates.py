"""Every layout of a machine."""

from collections.abc import Iterator, Sequence
from typing import Literal

from splitserve.config.layout import Layout, Pool, Role

Kind = Literal["aggregated", "split", "hybrid"]
KINDS: tuple[Kind, ...] = ("aggregated", "split", "hybrid")  # from the simplest to run


def kind_of(layout: Layout) -> Kind:
    return "aggregated" if layout.prefill is None else "hybrid" if layout.is_hybrid else "split"


def layouts_of(num_devices: int, tp_sizes: Sequence[int], *, hybrids: bool) -> Iterator[Layout]:
    """Those that leave too few devices idle to make one more worker."""
    for tp in tp_sizes:
        if tp <= num_devices and num_devices % tp < min(tp_sizes):
            yield Layout(None, Pool(Role.AGGREGATED, num_devices // tp, tp))
    for role in (Role.DECODE, Role.AGGREGATED) if hybrids else (Role.DECODE,):
        for prefill_tp in tp_sizes:
            for tp in tp_sizes:
                for count in range(1, (num_devices - tp) // prefill_tp + 1):
                    rest, idle = divmod(num_devices - count * prefill_tp, tp)
                    if idle < min(tp_sizes):
                        yield Layout(Pool(Role.PREFILL, count, prefill_tp), Pool(role, rest, tp))


def neighbours(layout: Layout, among: Sequence[Layout]) -> list[Layout]:
    """Layouts of the same workers in other numbers: the nearest, and some further off."""
    if layout.prefill is None:
        return []
    alike = [other for other in among if _workers(other) == _workers(layout)]
    alike.sort(key=lambda other: other.pools[0].count)
    place = alike.index(layout)
    moves = (3, -3, 1, -1) if len(alike) > 12 else (1, -1)
    return [alike[place + move] for move in moves if 0 <= place + move < len(alike)]


def _workers(layout: Layout) -> list[tuple[Role, int]]:
    return [(pool.role, pool.tp) for pool in layout.pools]
