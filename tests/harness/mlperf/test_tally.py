"""Which answers count as held back, among others that are not."""

import pytest

from harness.mlperf.tally import Tally, Timing
from splitserve.config.deployment import Bounds


def tally_of(*answers):
    """Each is (tokens, tokens in the first piece, ms from that to the last), after 1 s of TTFT."""
    tally = Tally(Bounds(ttft_ms=2000, tpot_ms=30, percentile=99))
    tally.timings = [
        Timing(0.0, 1000, 1000 + span_ms, count, num_first, had_keep_alives=False)
        for count, num_first, span_ms in answers
    ]
    return tally


def test_a_few_short_answers_that_a_busy_server_merged_are_not_held_against_it():
    tally = tally_of(*[(3, 1, 40)] * 90, *[(3, 3, 0)] * 10)
    assert max(tally.tpots_ms()) == 20 and not (tally.unmeasured_tpot() or tally.corrections())


@pytest.mark.parametrize(
    "answers", [[(3, 3, 0)] * 100, [(21, 1, 400)] * 90 + [(21, 21, 0)] * 10], ids=["all", "a tenth"]
)
def test_a_buffer_is_found_before_short_answers_and_before_one_replica_of_many(answers):
    assert "TPOT was not measured" in tally_of(*answers).unmeasured_tpot()


def test_a_corrected_tpot_is_never_more_than_the_whole_time_allows():
    assert tally_of((21, 20, 400)).tpots_ms() == [1400 / 20]
