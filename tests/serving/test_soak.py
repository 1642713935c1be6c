from benchmarks.soak import FAULTS, soak


async def test_a_short_soak_loses_nothing(tiny_model):
    tally = await soak(tiny_model, num_requests=200, num_faults=len(FAULTS), seed=1)
    assert (tally.wrong, tally.failed, tally.leaked) == (0, [], {})
    assert tally.cancelled and set(tally.faults) == set(FAULTS)
