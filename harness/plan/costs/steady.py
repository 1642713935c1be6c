"""A worker in a steady state, where every step is the average one. Arithmetic, with no queues.

It ignores bursts, so it overestimates. That makes it a first guess, and safe to prune with.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.plan.pools import Groups, generating
from harness.workload.workload import Lengths
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Role
from splitserve.policy.step_costs import StepCosts, step_time_ms, usual_rank_tokens

Floats = NDArray[np.float64]

_LOADS = np.geomspace(1e-4, 1, 400)  # shares of the most requests that a step can serve
LOCAL_SHARES = np.linspace(0, 0.95, 20)  # of the prompts, that a hybrid's workers may keep


@dataclass(frozen=True)
class MeanRequest:
    """The work of the average request, in the terms of `StepWork`.

    With a prefix cache, `prompt`, `pairs` and `long_prompt` are of the tokens that are computed.
    """

    prompt: float
    pairs: float
    decodes: float
    context: float
    long_prompt: float  # at the 99th percentile
    cached: float = 0.0  # the rest of the prompt
    common: float = 0.0  # tokens whose KV it shares with other requests, where memory is full

    @classmethod
    def of(cls, prompt_lens: Lengths, output_lens: Lengths) -> "MeanRequest":
        prompts, decodes = prompt_lens.astype(np.float64), output_lens - 1.0
        return cls(
            prompt=float(prompts.mean()),
            pairs=float((prompts**2 / 2).mean()),
            decodes=float(decodes.mean()),
            context=float((decodes * (prompts + (decodes + 1) / 2)).mean()),
            long_prompt=float(np.quantile(prompts, 0.99)),
        )

    @property
    def held(self) -> float:
        """The tokens in the KV of the average decoding request."""
        return self.context / self.decodes if self.decodes else self.whole_prompt

    @property
    def whole_prompt(self) -> float:
        return self.prompt + self.cached


@dataclass(frozen=True)
class Steady:
    qps: float  # of one worker
    batch: float
    step_ms: float


def average_step_ms(
    costs: StepCosts, request: MeanRequest, prefills: Floats, generations: Floats, gain: float = 1.0
) -> Floats:
    """The time of steps that each do so many requests' prefill, and so many requests' decoding.

    `gain` is `tokens_a_step`.
    """
    num_prefill_tokens, num_decodes = (
        prefills * request.prompt,
        generations * request.decodes / gain,
    )
    return np.asarray(
        step_time_ms(
            costs,
            costs.dense_ms_at(num_prefill_tokens + num_decodes * (1 + costs.num_drafts)),
            np.minimum(prefills, 1),
            num_prefill_tokens,
            prefills * request.pairs,
            num_decodes,
            generations * request.context / gain,
            np.maximum(prefills, generations),
            usual_rank_tokens(costs, np.minimum(prefills, 1), num_prefill_tokens),
        )
    )


def tokens_a_step(num_drafts: int, acceptance: float) -> float:
    """What a decode gains on average, when each further draft is kept with this chance."""
    return sum(acceptance**kept for kept in range(num_drafts + 1))


def steady_state(
    group: WorkerGroup, request: MeanRequest, most_tpot_ms: float = np.inf, local_share: float = 1.0
) -> Steady:
    """The fastest state that the settings allow. `local_share` is for a hybrid's workers."""
    assert group.costs is not None
    engine, role = group.engine, group.pool.role
    prefills = 0.0 if role is Role.DECODE else local_share
    generates = float(role is not Role.PREFILL)
    gain = engine.tokens_per_step
    decodes = generates * request.decodes / gain
    own_context = max(request.context - request.decodes * request.common, request.decodes**2 / 2)
    beside = (engine.state_blocks + 0.5) * engine.block_size  # its state, and a last block's room
    held = generates * (own_context + request.decodes * beside) / gain
    needs = (
        (prefills * request.prompt + decodes * (1 + engine.num_drafts), engine.max_num_tokens),
        (decodes + 1, min(engine.max_batch_size, engine.max_num_tokens)),
        (held + request.prompt, engine.num_blocks * engine.block_size),
    )
    requests = _LOADS * min(room / need for need, room in needs if need)
    step_ms = average_step_ms(group.costs, request, prefills * requests, generates * requests, gain)
    most_step_ms = most_tpot_ms * gain
    if step_ms[0] > most_step_ms:
        return Steady(0.0, 0.0, float(step_ms[0]))
    requests = np.minimum(requests, np.interp(most_step_ms, step_ms, requests))
    step_ms = np.minimum(step_ms, most_step_ms)
    best = int((requests / step_ms).argmax())
    qps = float(1000 * requests[best] / step_ms[best])
    return Steady(qps, float(requests[best] * decodes), float(step_ms[best]))


def pool_qps(group: WorkerGroup, request: MeanRequest, tpot_ms: float, shares: Floats) -> Floats:
    """The rate that a pool allows its layout, at each share of the prompts that skip prefill."""
    if group.pool.role is Role.PREFILL:
        qps = group.pool.count * steady_state(group, request).qps
        return np.asarray(np.divide(qps, 1 - shares, out=0 * shares, where=shares < 1))
    tpot_ms = tpot_ms if request.decodes else np.inf
    states = (steady_state(group, request, tpot_ms, share) for share in shares.tolist())
    return np.array([group.pool.count * state.qps for state in states])


def steady_qps(groups: Groups, request: MeanRequest, tpot_ms: float = np.inf) -> float:
    """A layout's rate when its generating pool's average TPOT is at most `tpot_ms`."""
    return layout_qps(groups, lambda group, shares: pool_qps(group, request, tpot_ms, shares))


def layout_qps(groups: Groups, qps_of: Callable[[WorkerGroup, Floats], Floats]) -> float:
    """At the best share of prompts that skip prefill. `qps_of` answers as `pool_qps`."""
    shares = np.array([float(len(groups) == 1)])
    if len(groups) > 1 and generating(groups).pool.role is Role.AGGREGATED:
        shares = LOCAL_SHARES
    return float(np.min([qps_of(each, shares) for each in groups], 0).max())


def smooth_interval(step_ms: float) -> int:
    """The most tokens in a streamed chunk, for chunks to come at most half a second apart."""
    return max(int(500 / step_ms), 1)
