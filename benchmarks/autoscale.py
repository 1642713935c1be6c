"""The autoscaler on ServeGen's second week, whose first week its rules were chosen on.

The peers have the same workers: the smallest fixed fleet that holds 99%, and a schedule that knows
the future. The week's 100 million requests are also simulated in full, to check the preview's
sample of them. `python -m benchmarks.autoscale 1` takes the first week.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.ndimage import maximum_filter1d

from benchmarks.autoscale_cases import START_S, case_of, in_full, qwen_in, servegen, servegen_file
from benchmarks.planned_load import printed
from benchmarks.table import Row, record
from harness.autoscale import traffic as traffics
from harness.autoscale.attainment import attainment, stretches_of
from harness.autoscale.fixed_fleet import smallest_fixed
from harness.autoscale.replay import replay
from harness.autoscale.sample import Mix
from harness.autoscale.settings import Counts

WEEK_S = 7 * 86400


def sampled(capacity, traffic, ready, **budget):
    stretches = stretches_of(capacity, traffic, ready)
    return attainment(capacity, traffic, stretches, ready[stretches.firsts], **budget)


def with_foresight(capacity, traffic, rates):
    """Each minute has the cheapest fleet for its true rate, started just in time, and drained free.

    The fleets are made for a lower and lower share of the rate, for as long as that holds 99%.
    """
    settings, ticks, best = capacity.settings, round(60 / traffic.tick_s), None
    middles_s = np.arange(30, traffic.duration_s + 30, 60)
    columns = (rates.qps, rates.prompts, rates.answers)
    minutes = [
        *zip(*(np.interp(middles_s, rates.times_s, c).tolist() for c in columns), strict=True)
    ]
    for share in np.arange(1.04, 0.8, -0.02):
        fleets = [Counts(0, 0)]
        for qps, *lengths in minutes:
            mix = capacity.rounded(Mix(*lengths))
            fleets.append(capacity.cheapest(share * qps, mix, fleets[-1], Counts(999, 999), 0.2))
        ready = np.repeat(fleets[1:], ticks, axis=0)[: len(traffic.arrivals)]
        ahead = 1 + round(START_S / traffic.tick_s)
        paid = maximum_filter1d(ready, ahead, axis=0, origin=-(ahead // 2))
        within = sampled(capacity, traffic, ready, most_requests=1e6)
        if within < 0.99 and best:
            break
        best = (paid @ settings.sizes).sum() * traffic.tick_s / 3600, within
    return best


def week_rows(model, week):
    rates = servegen((week - 1) * WEEK_S, week * WEEK_S)
    capacity, traffic = case_of(model, rates)
    settings, ours = capacity.settings, replay(capacity, traffic)
    hours, estimate = ours.gpu_hours, sampled(capacity, traffic, ours.ready)
    fixed = smallest_fixed(capacity, traffic)
    fixed_hours = settings.num_devices(fixed.counts) * traffic.duration_s / 3600
    least_hours, least_within = with_foresight(capacity, traffic, rates)
    print(hours, estimate, len(ours.schedule), fixed, least_hours, file=sys.stderr)
    yield (
        f"ServeGen's week {week}: share within bounds, every request simulated",
        f"{in_full(capacity, traffic, ours.ready):.2%}, in {len(ours.schedule) - 1:,} changes",
        *(f"the preview's sample: {estimate:.2%}", "", "99%"),
    )
    peer = f"{settings.layout(fixed.counts)}: {fixed_hours:,.0f}, at {fixed.attainment:.2%}"
    ratio = f"{hours / fixed_hours:.2f}x"
    yield "... GPU-hours, against the smallest fixed fleet", f"{hours:,.0f}", peer, ratio, "0.55x"
    peer, ratio = f"{least_hours:,.0f}, at {least_within:.2%}", f"{hours / least_hours:.2f}x"
    yield "... and against a schedule with foresight", f"{hours:,.0f}", peer, ratio, "1.2x"

    for hour, counts in ((12, Counts(24, 8)), (18, Counts(24, 4)), (36, Counts(16, 8))):
        busy = traffics.at_rates(
            servegen(3600 * hour, 3600 * (hour + 3)), capacity.workload, 15, settings.max_seq_len, 0
        )
        ready = np.tile(counts, (len(busy.arrivals), 1))
        tenth = sampled(capacity, busy, ready, most_requests=busy.arrivals.sum() / 10)
        yield (
            f"A sampled tenth of hours {hour} to {hour + 3}, on a fixed {settings.layout(counts)}",
            *(f"{tenth:.2%}", f"in full: {in_full(capacity, busy, ready):.2%}", "", ""),
        )

    changes = []
    for seed, qps in enumerate(np.geomspace(1, 500, 100)):
        steady = traffics.Rates(np.array([0, 3600]), np.array([qps, qps]))
        hour = traffics.at_rates(steady, capacity.workload, 15, settings.max_seq_len, seed)
        changes.append(len(replay(capacity, hour).schedule) - 1)
    ours = f"at most {max(changes)}, and {np.mean(changes):.1f} on average"
    yield "Changes in a steady hour, at 100 rates from 1 to 500 a second", ours, "", "", "2"


def speed_row(model):
    flags = ("--model", model, "--ttft-ms", 1000, "--tpot-ms", 50, "--start-s", START_S)
    before_s, began_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic()
    printed("size", *flags, "--rates", servegen_file(), "--offer", "h200:1")
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before_s
    print(f"{time.monotonic() - began_s:.0f} s by the clock", file=sys.stderr)
    return Row(
        "A preview of fourteen days, CPU time", f"{cpu_s:.0f} s", "", "", "", "60 s", "measured"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        qwen = qwen_in(Path(folder))
        rows = [
            Row(measure, ours, peer, "", ratio, target, "predicted")
            for measure, ours, peer, ratio, target in week_rows(qwen, int([*sys.argv, 2][1]))
        ]
        record("autoscale", [*rows, speed_row(qwen)])
