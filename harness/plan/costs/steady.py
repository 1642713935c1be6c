"""A worker in a steady state, where every step is the average one. Arithmetic, with no queues.

It ignores bursts, so it overestimates. That makes it a first guess, and safe to prune with.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.workload.workload import Lengths
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Role
from splitserve.policy.step_costs import StepCosts

Floats = NDArray[np.float64]

_LOADS = np.geomspace(1e-4, 1, 400)  # shares of the most requests that a step can serve
_LOCAL_SHARES = np.linspace(0, 0.95, 20)


@dataclass(frozen=True)
class Shape:
    """The work of the average request, in the terms of `StepWork`."""

    prompt: float
    pairs: float
    decodes: float
    context: float
    long_prompt: float  # at the 99th percentile

    @classmethod
    def of(cls, prompt_lens: Lengths, output_lens: Lengths) -> "Shape":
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
        return self.context / self.decodes if self.decodes else self.prompt


@dataclass(frozen=True)
class Steady:
    qps: float  # of one worker
    batch: float
    step_ms: float


def average_step_ms(
    costs: StepCosts, shape: Shape, prefills: Floats, generations: Floats
) -> Floats:
    """The time of steps that each do so many requests' prefill, and so many requests' decoding."""
    num_tokens = prefills * shape.prompt + generations * shape.decodes
    prefill_ms = shape.prompt * costs.prefill_token_ms + shape.pairs * costs.pair_ms
    decode_ms = shape.decodes * costs.decode_ms + shape.context * costs.context_token_ms
    return np.asarray(
        costs.dense_ms_at(num_tokens)
        + np.minimum(prefills, 1) * costs.prefill_step_ms
        + prefills * prefill_ms
        + generations * decode_ms
        + np.maximum(prefills, generations) * costs.request_ms
    )


def steady_state(
    group: WorkerGroup, shape: Shape, most_step_ms: float = np.inf, local_share: float = 1.0
) -> Steady:
    """The fastest state that the settings allow. `local_share` is for a hybrid's workers."""
    assert group.costs is not None
    engine, role = group.engine, group.pool.role
    prefills = 0.0 if role is Role.DECODE else local_share
    generates = float(role is not Role.PREFILL)
    decodes = generates * shape.decodes
    held = generates * (shape.context + shape.decodes * engine.block_size / 2)
    needs = (
        (prefills * shape.prompt + decodes, engine.max_num_tokens),
        (decodes + 1, min(engine.max_batch_size, engine.max_num_tokens)),
        (held + shape.prompt, engine.num_blocks * engine.block_size),
    )
    requests = _LOADS * min(room / need for need, room in needs if need)
    step_ms = average_step_ms(group.costs, shape, prefills * requests, generates * requests)
    if step_ms[0] > most_step_ms:
        return Steady(0.0, 0.0, float(step_ms[0]))
    requests = np.minimum(requests, np.interp(most_step_ms, step_ms, requests))
    step_ms = np.minimum(step_ms, most_step_ms)
    best = int((requests / step_ms).argmax())
    qps = float(1000 * requests[best] / step_ms[best])
    return Steady(qps, float(requests[best] * decodes), float(step_ms[best]))


def steady_qps(groups: tuple[WorkerGroup, ...], shape: Shape, tpot_ms: float = np.inf) -> float:
    """A layout's rate when no average step of its generating pool is longer than `tpot_ms`."""
    last = groups[-1]
    if not shape.decodes:
        tpot_ms = np.inf
    if len(groups) == 1:
        return last.pool.count * steady_state(last, shape, tpot_ms).qps
    remote_qps = groups[0].pool.count * steady_state(groups[0], shape).qps
    shares = _LOCAL_SHARES if last.pool.role is Role.AGGREGATED else (0.0,)
    return max(
        min(
            remote_qps / (1 - float(share)),
            last.pool.count * steady_state(last, shape, tpot_ms, float(share)).qps,
        )
        for share in shares
    )
