"""A quick part of `python -m benchmarks.size_search`, with replicas of up to eight GPUs."""

import pytest

from benchmarks.size_search import case_of, exhaustive, sharing_simulations, sized


@pytest.mark.parametrize("seed", [201, 202])
def test_size_is_near_an_exhaustive_search_and_never_cheaper_for_a_higher_rate(test_data, seed):
    spec, qps = case_of(seed, test_data / "serving/configs", most_devices=8)
    with sharing_simulations(spec) as trials:
        found, less, more = (sized(spec, share * qps).devices for share in (3, 2.7, 3.3))
        fewest, fleet, *_ = exhaustive(spec, 3 * qps, trials)
    assert fleet and fewest <= found <= max(1.05 * fewest, fewest + 1)
    assert less <= found <= more
