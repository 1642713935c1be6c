"""Traffic over time, for a preview: a trace's own requests, or Poisson arrivals at given rates."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.autoscale.sample import Mix, mix_of, spreads_of, stretched, within
from harness.plan.costs.steady import Floats
from harness.plan.simulator.queries import Queries
from harness.workload.arrivals import query_rows
from harness.workload.workload import Workload
from splitserve.errors import BadInput

_MOST_TICKS = 1_000_000
_FIRST_REQUESTS = 200  # of a trace, which stand for the load that its fleet was started for


@dataclass(frozen=True)
class Rates:
    """Each changes evenly from one row to the next."""

    times_s: Floats  # ascending from 0
    qps: Floats
    prompts: Floats | None = None  # the mean lengths; None for the workload's
    answers: Floats | None = None


@dataclass(frozen=True, kw_only=True)
class Traffic:
    tick_s: float
    # One for each tick.
    arrivals: NDArray[np.int64]
    prompt_tokens: Floats
    answer_tokens: Floats
    first_qps: float
    first_mix: Mix
    queries: Callable[[int, int], Queries]  # of the ticks in a range

    @property
    def duration_s(self) -> float:
        return len(self.arrivals) * self.tick_s


def at_rates(rates: Rates, sample: Workload, tick_s: float, max_seq_len: int, seed: int) -> Traffic:
    """No tick's draw depends on a later one's, so what comes later changes no earlier decision."""
    middles_s = (np.arange(_num_ticks(rates.times_s[-1], tick_s)) + 0.5) * tick_s
    for_arrivals, *for_lengths = np.random.default_rng(seed).spawn(3)
    arrivals = for_arrivals.poisson(tick_s * np.interp(middles_s, rates.times_s, rates.qps))
    own = mix_of(sample)
    prompts, answers = (
        np.full(len(arrivals), mean)
        if given is None
        else np.interp(middles_s, rates.times_s, given)
        for given, mean in zip((rates.prompts, rates.answers), own, strict=True)
    )
    prompt_tokens, answer_tokens = (
        means * np.maximum(arrivals + spread * arrivals**0.5 * rng.normal(size=len(means)), 0)
        for means, spread, rng in zip(
            (prompts, answers), spreads_of(sample), for_lengths, strict=True
        )
    )

    def queries(first: int, end: int) -> Queries:
        rng = np.random.default_rng([seed, first])
        ticks = np.repeat(np.arange(len(arrivals))[first:end], arrivals[first:end])
        rows = query_rows(sample, int(rng.integers(2**32)), len(ticks))
        arrivals_ms = 1000 * tick_s * np.sort(ticks + rng.random(len(ticks)))
        mix = Mix(prompts[ticks].mean(), answers[ticks].mean())
        prompt_lens, output_lens = within(
            sample.prompt_lens[rows] * prompts[ticks] / own.prompt,
            sample.output_lens[rows] * answers[ticks] / own.answer,
            max_seq_len,
        )
        drawn = Queries.of(stretched(sample, mix, max_seq_len), rows, arrivals_ms)
        return dataclasses.replace(drawn, prompt_lens=prompt_lens, output_lens=output_lens)

    return Traffic(
        tick_s=tick_s,
        arrivals=arrivals,
        prompt_tokens=np.maximum(prompt_tokens, arrivals),
        answer_tokens=np.maximum(answer_tokens, arrivals),
        first_qps=float(rates.qps[0]),
        first_mix=Mix(float(prompts[0]), float(answers[0])),
        queries=queries,
    )


def of_trace(trace: Workload, tick_s: float, max_seq_len: int) -> Traffic:
    times_s = trace.arrivals_s
    assert times_s is not None
    num_ticks = _num_ticks(times_s[-1], tick_s)
    ticks = np.minimum(times_s // tick_s, num_ticks - 1).astype(np.int64)
    prompt_lens, output_lens = within(trace.prompt_lens, trace.output_lens, max_seq_len)
    trace = dataclasses.replace(trace, prompt_lens=prompt_lens, output_lens=output_lens)
    head = min(_FIRST_REQUESTS, len(trace) - 1)

    def queries(first: int, end: int) -> Queries:
        rows = np.arange(*np.searchsorted(ticks, (first, end)))
        return Queries.of(trace, rows, 1000 * times_s[rows])

    return Traffic(
        tick_s=tick_s,
        arrivals=np.bincount(ticks, minlength=num_ticks),
        prompt_tokens=np.bincount(ticks, prompt_lens, num_ticks).astype(np.float64),
        answer_tokens=np.bincount(ticks, output_lens, num_ticks).astype(np.float64),
        first_qps=head / max(float(times_s[head]), 1.0),
        first_mix=Mix(float(prompt_lens[: head + 1].mean()), float(output_lens[: head + 1].mean())),
        queries=queries,
    )


def _num_ticks(duration_s: float, tick_s: float) -> int:
    if duration_s > _MOST_TICKS * tick_s:
        raise BadInput(
            f"the traffic lasts {duration_s / 86400:,.0f} days, and a preview with such starts "
            f"takes at most {_MOST_TICKS * tick_s // 86400:.0f}: check the unit of its times"
        )
    return max(math.ceil(duration_s / tick_s), 1)
