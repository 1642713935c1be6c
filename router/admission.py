"""Whether a request can still meet its bounds, given what is already admitted. Pure."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from router.traffic import Shape, Traffic
from router.workers.load import Load
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.errors import Overloaded
from splitserve.policy.routing import choose_decode
from splitserve.policy.step_costs import StepWork

# The share of a bound that a prediction may use. The rest is for what it cannot see: the
# frontend, the network, and the chance of an unlucky step.
_TTFT_SHARE = 0.8
_TPOT_SHARE = 0.85


class PoolLoad(NamedTuple):
    loads: Sequence[Load]
    slowdown: float  # of its recent steps, against the step-cost table


class Admission:
    def __init__(self, deployment: Deployment, traffic: Traffic) -> None:
        self._deployment = deployment
        self._traffic = traffic

    def check(
        self,
        prompt_tokens: int,
        max_tokens: int,
        prefill: PoolLoad,
        decode: PoolLoad,
    ) -> None:
        """An idle deployment refuses nothing, since waiting could not help."""
        deployment, bounds = self._deployment, self._deployment.bounds
        everywhere = sum(load.in_flight for load in (*prefill.loads, *decode.loads))
        in_flight = max(self._traffic.in_flight, everywhere)
        if deployment.benchmark or not in_flight:
            return
        room = deployment.groups[-1].engine.max_batch_size + deployment.max_queued
        if in_flight >= room * max(len(decode.loads), 1):
            raise Overloaded("queue_full", f"the queue is full, with {in_flight} requests")
        if not bounds or not decode.loads or not all(group.costs for group in deployment.groups):
            return
        ttft_ms, tpot_ms = self._predict(prompt_tokens, max_tokens, prefill, decode)
        if ttft_ms > _TTFT_SHARE * bounds.ttft_ms:
            raise _too_slow("ttft", ttft_ms, bounds.ttft_ms)
        if max_tokens > 1 and tpot_ms > _TPOT_SHARE * bounds.tpot_ms:
            raise _too_slow("tpot", tpot_ms, bounds.tpot_ms)

    def _predict(
        self, prompt_tokens: int, max_tokens: int, prefill: PoolLoad, decode: PoolLoad
    ) -> tuple[float, float]:
        """TTFT and TPOT by the way that uses less of the bounds, where there are two."""
        deployment, ways = self._deployment, []
        usual = self._traffic.usual(prompt_tokens, max_tokens)
        request = self._traffic.shape(prompt_tokens, max_tokens)
        layout, group = deployment.layout, deployment.groups[-1]
        if layout.prefill and prefill.loads:
            queued = min(load.queued for load in prefill.loads) + prompt_tokens
            ttft_ms = (
                _prefill_ms(deployment.groups[0], queued, usual, StepWork()) * prefill.slowdown
            )
            coming = sum(load.in_flight for load in prefill.loads)
            tpot_ms = _remote_tpot_ms(group, decode, self._traffic, usual, request, coming, ttft_ms)
            ways.append((ttft_ms, tpot_ms))
        if layout.is_hybrid or not ways:
            ways.append(_local_latencies_ms(group, decode, usual, request))
        bounds = deployment.bounds
        assert bounds
        return min(ways, key=lambda way: max(way[0] / bounds.ttft_ms, way[1] / bounds.tpot_ms))


def _too_slow(reason: str, predicted_ms: float, bound_ms: float) -> Overloaded:
    return Overloaded(
        reason,
        f"at this load {reason.upper()} would be about {predicted_ms:,.0f} ms, "
        f"which puts the bound of {bound_ms:,g} ms at risk",
    )


def _remote_tpot_ms(
    group: WorkerGroup,
    pool: PoolLoad,
    traffic: Traffic,
    usual: Shape,
    request: Shape,
    coming: int,
    ttft_ms: float,
) -> float:
    """The first token has been sent by then, so the wait for a place in the batch counts too."""
    assert group.costs
    present = sum(load.in_flight for load in pool.loads) / len(pool.loads)
    stay_ms = usual.output_tokens * group.costs.step_ms(_batch(group, pool, usual, present + 1))
    # Of those in the prefill queue, the ones that come early will have left again.
    wanted = present + 1 + coming / len(pool.loads) * min(1, stay_ms * pool.slowdown / ttft_ms)
    step_ms = group.costs.step_ms(_batch(group, pool, usual, wanted)) * pool.slowdown
    wait_ms = _wait_ms(group, usual, wanted, step_ms)
    if (ahead := (wanted - _places(group, usual)) * len(pool.loads)) > 0:
        # Answers that began together end together, so places free up in waves.
        wave_ms = traffic.tokens_left(math.ceil(ahead) - 1, usual) * step_ms - ttft_ms
        wait_ms = max(wait_ms, wave_ms)
    wait_ms += step_ms / 2 + group.costs.transfer_ms(int(request.prompt_tokens))
    return step_ms + wait_ms / max(request.output_tokens - 1, 1)


def _local_latencies_ms(
    group: WorkerGroup, pool: PoolLoad, usual: Shape, request: Shape
) -> tuple[float, float]:
    assert group.costs
    held, queued = [load.held for load in pool.loads], [load.queued for load in pool.loads]
    load = pool.loads[choose_decode(held, queued, 0)]
    # The queued prompts will soon be decoding too, or as many of them as full steps can feed.
    decoding = load.in_flight - load.queued / usual.prompt_tokens
    fed = group.engine.max_num_tokens * usual.output_tokens / sum(usual)
    batch = _batch(group, pool, usual, min(load.in_flight, max(decoding, fed)) + 1)
    # At a steady load, each finished answer makes way for one new prompt.
    replacing = batch.num_decodes * usual.prompt_tokens / usual.output_tokens
    prefill_tokens = min(replacing, group.engine.max_num_tokens - batch.num_decodes)
    step_ms = group.costs.step_ms(_mixed(batch, prefill_tokens, usual)) * pool.slowdown
    ttft_ms = _prefill_ms(group, load.queued + request.prompt_tokens, usual, batch) * pool.slowdown
    return max(ttft_ms, _wait_ms(group, usual, load.in_flight + 1, step_ms)), step_ms


def _places(group: WorkerGroup, usual: Shape) -> float:
    """How many usual requests a worker can run at once."""
    engine = group.engine
    fitting = (
        engine.num_blocks * engine.block_size / (usual.prompt_tokens + usual.output_tokens / 2)
    )
    return max(min(engine.max_batch_size, engine.max_num_tokens, fitting), 1)


def _batch(group: WorkerGroup, pool: PoolLoad, usual: Shape, wanted: float) -> StepWork:
    size = math.ceil(max(min(wanted, _places(group, usual)), 1))
    present = sum(load.in_flight for load in pool.loads)
    length = sum(load.held for load in pool.loads) / present if present else usual.prompt_tokens
    return StepWork(num_decodes=size, num_context_tokens=int(size * length))


def _wait_ms(group: WorkerGroup, usual: Shape, wanted: float, step_ms: float) -> float:
    places = _places(group, usual)
    return max(wanted - places, 0) * usual.output_tokens * step_ms / places


def _mixed(batch: StepWork, prefill_tokens: float, usual: Shape) -> StepWork:
    return StepWork(
        int(prefill_tokens),
        prefill_tokens * usual.prompt_tokens / 2,
        batch.num_decodes,
        batch.num_context_tokens,
        round(prefill_tokens / usual.prompt_tokens),
    )


def _prefill_ms(group: WorkerGroup, tokens: float, usual: Shape, batch: StepWork) -> float:
    """How long so many prompt tokens take, in steps that also carry `batch`."""
    assert group.costs
    num_steps = math.ceil(tokens / max(group.engine.max_num_tokens - batch.num_decodes, 1))
    return num_steps * group.costs.step_ms(_mixed(batch, tokens / num_steps, usual))
