"""A quick part of `python -m benchmarks.size_search`, with replicas of up to eight GPUs."""

import pytest

from benchmarks.size_search import case_of, exhaustive, sized


@pytest.mark.parametrize("seed", [201, 202])
def test_size_is_near_an_exhaustive_search_and_never_cheaper_for_a_higher_rate(test_data, seed):
    spec, qps = case_of(seed, test_data / "serving/configs", most_devices=8)
    fewest, fleet, *_ = exhaustive(spec, 3 * qps)
    less, found, more = (sized(spec, share * qps).devices for share in (2.7, 3, 3.3))
    assert fleet and fewest <= found <= max(1.05 * fewest, fewest + 1)
    assert less <= found <= more
