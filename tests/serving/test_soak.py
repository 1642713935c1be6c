from benchmarks.soak import soak
from benchmarks.soak_faults import FATAL, HIDDEN


async def test_a_short_soak_loses_nothing(tiny_model):
    tally = await soak(tiny_model, [(200, list(HIDDEN)), (60, list(FATAL))], seed=1)
    assert (tally.wrong, tally.failed, tally.leaked) == ([], [], [])
    assert tally.cancelled and tally.cache_hits and tally.interrupted
