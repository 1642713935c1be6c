"""Prefetching a run of weights from several pages at once.

An Intel core's own prefetcher follows each page apart, so it reads one page after another at two
thirds of the speed at which it reads several together.
"""

from splitserve.engine.cpu.kernels.primitives import inlined, prefetch

_PAGES, _PAGE_BYTES, _LINE_BYTES = 8, 4096, 64
_WINDOW_BYTES = _PAGES * _PAGE_BYTES
LEAD_BYTES = 2 * _WINDOW_BYTES


@inlined
def fetch_until(fetched: int, goal: int) -> int:
    """Go on from one address to another, and return where it stopped.

    Each turn takes a line of every page in the window, so the last of them is a window behind.
    """
    while fetched < goal:
        first = (fetched & -_WINDOW_BYTES) + (fetched & (_WINDOW_BYTES - 1)) // _PAGES
        for page in range(_PAGES):
            prefetch(first + page * _PAGE_BYTES)
        fetched += _PAGES * _LINE_BYTES
    return fetched
