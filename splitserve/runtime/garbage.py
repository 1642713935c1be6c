"""When a serving process looks for garbage cycles.

Python's own trigger counts new containers, and so fires under any steady load. With thousands of
live streams each collection then stops the process for tens of milliseconds, and frees next to
nothing: only a request that fails or is cancelled leaves a cycle. So we go by the heap's growth.
"""

import asyncio
import gc
import sys
from collections.abc import Callable

_GROWTH = 2
_SPARE_BLOCKS = 20_000  # a megabyte or two
_BLOCKS_A_REQUEST = 1000  # most are its tokens
_PERIOD_S = 2.0


class GarbageCollector:
    """Collects when the heap's growth beyond what requests in flight explain has doubled."""

    def __init__(self, in_flight: Callable[[], int]) -> None:
        self._in_flight = in_flight
        self._idle_blocks = sys.getallocatedblocks()
        self._least_blocks = 0  # unexplained, since the last collection

    def check(self) -> None:
        num_blocks = self._unexplained_blocks()
        if num_blocks > _GROWTH * self._least_blocks + _SPARE_BLOCKS:
            gc.collect()
            self._least_blocks = self._unexplained_blocks()
        else:
            self._least_blocks = min(self._least_blocks, num_blocks)

    async def run(self) -> None:
        gc.freeze()
        if self._idle_blocks:  # under PYTHONMALLOC=malloc, none are counted
            gc.disable()
        while True:
            await asyncio.sleep(_PERIOD_S)
            self.check()

    def _unexplained_blocks(self) -> int:
        explained = self._idle_blocks + _BLOCKS_A_REQUEST * self._in_flight()
        return max(sys.getallocatedblocks() - explained, 0)
