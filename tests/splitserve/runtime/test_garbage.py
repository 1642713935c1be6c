import gc
import weakref

import pytest

from splitserve.runtime.garbage import GarbageCollector


class Cycle:
    def __init__(self, num_blocks):
        self.itself, self.ballast = self, [object() for _ in range(num_blocks)]


@pytest.fixture(autouse=True)
def only_our_collections():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_cycles_are_freed_once_they_add_up():
    collector = GarbageCollector(lambda: 0)
    small = weakref.ref(Cycle(5000))
    collector.check()
    assert small()
    large = weakref.ref(Cycle(50_000))
    collector.check()
    assert not small() and not large()


def test_a_heap_that_is_in_use_is_not_searched_again_until_it_has_doubled():
    collector, kept = GarbageCollector(lambda: 0), Cycle(100_000)
    collector.check()
    cycle = weakref.ref(Cycle(50_000))
    collector.check()
    assert cycle()
    kept.ballast += [object() for _ in range(100_000)]
    collector.check()
    assert not cycle()


def test_growth_that_requests_explain_waits_until_they_have_gone():
    in_flight = 200
    collector = GarbageCollector(lambda: in_flight)
    cycle = weakref.ref(Cycle(100_000))
    collector.check()
    assert cycle()
    in_flight = 0
    collector.check()
    assert not cycle()
