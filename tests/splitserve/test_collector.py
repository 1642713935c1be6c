import gc
import sys
import weakref

import pytest

from splitserve.collector import Collector


class Cycle:
    def __init__(self, num_blocks):
        self.itself, self.ballast = self, [object() for _ in range(num_blocks)]


@pytest.fixture(autouse=True)
def only_our_collections():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_cycles_are_freed_once_the_heap_has_doubled():
    collector, heap = Collector(lambda: 0), sys.getallocatedblocks()
    small = weakref.ref(Cycle(heap // 2))
    collector.check()
    assert small()
    large = weakref.ref(Cycle(heap))
    collector.check()
    assert not small() and not large()


def test_growth_that_requests_explain_waits_until_they_have_gone():
    heap = sys.getallocatedblocks()
    in_flight = heap // 500
    collector = Collector(lambda: in_flight)
    cycle = weakref.ref(Cycle(2 * heap))
    collector.check()
    assert cycle()
    in_flight = 0
    collector.check()
    assert not cycle()
