"""Prefetching a run of weights from several pages at once.

An Intel core's own prefetcher follows each page apart, so it reads one page after another at two
thirds of the speed at which it reads several together.
"""

from typing import Any

from numba import types

from splitserve.engine.cpu.kernels.emitter import I8, I64, Emitter, Value
from splitserve.engine.cpu.kernels.primitives import inlined, primitive

_PAGES, _PAGE_BYTES, _LINE_BYTES = 8, 4096, 64
_WINDOW_BYTES = _PAGES * _PAGE_BYTES
TURN_BYTES = _PAGES * _LINE_BYTES
LEAD_BYTES = _WINDOW_BYTES * 5 // 4


def emit_turn(emit: Emitter, address: Value) -> Any:
    """A line of each page of the address's window. Calls `TURN_BYTES` apart cover the window."""
    builder = emit.builder
    within = builder.and_(address, I64(_WINDOW_BYTES - 1))
    first = builder.add(builder.sub(address, within), builder.udiv(within, I64(_PAGES)))
    for page in range(_PAGES):
        emit.prefetch(emit.at(builder.inttoptr(first, I8.as_pointer()), page, _PAGE_BYTES), level=2)


_turn = primitive(types.void, types.int64)(emit_turn)


@inlined
def fetch_until(fetched: int, goal: int) -> int:
    """Go on from one address to another. Returns where to go on from next."""
    while fetched < goal:
        _turn(fetched)
        fetched += TURN_BYTES
    return fetched
