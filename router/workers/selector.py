"""Apply the routing policy to the workers that are usable now."""

import itertools

from router.workers.handle import WorkerHandle
from splitserve.config.deployment import Bounds, Deployment
from splitserve.policy import routing

# A hybrid must weigh the two latencies against something, even if the user set no bounds.
_USUAL_BOUNDS = Bounds(ttft_ms=2000, tpot_ms=200)


class WorkerSelector:
    def __init__(self, deployment: Deployment) -> None:
        self._has_prefill = deployment.layout.prefill is not None
        self._is_hybrid = deployment.layout.is_hybrid
        self._bounds = deployment.bounds or _USUAL_BOUNDS
        self._paces = [
            routing.pace_of(group.costs, group.engine.max_num_tokens, group.pool.attention_dp)
            for group in deployment.groups
            if group.costs
        ]
        self._prefill_turns, self._decode_turns = itertools.count(), itertools.count()

    def prefill(self, workers: list[WorkerHandle]) -> WorkerHandle:
        queued = [worker.load.queued for worker in workers]
        return workers[routing.choose_prefill(queued, next(self._prefill_turns))]

    def decode(self, workers: list[WorkerHandle]) -> WorkerHandle:
        loads = [worker.load for worker in workers]
        held, queued = [load.held for load in loads], [load.queued for load in loads]
        return workers[routing.choose_decode(held, queued, next(self._decode_turns))]

    def for_prompt(
        self, prompt_tokens: int, prefills: list[WorkerHandle], decodes: list[WorkerHandle]
    ) -> WorkerHandle:
        """The worker that is to compute this prompt, from either pool."""
        if not (self._has_prefill and prefills):
            return self.decode(decodes)
        remote = self.prefill(prefills)
        if not self._is_hybrid:
            return remote
        local = self.decode(decodes)
        load = local.load
        if len(self._paces) < 2:  # with no step costs, the shorter queue is all there is to go by
            return local if load.queued < remote.load.queued else remote
        is_local = routing.prefills_locally(
            prompt_tokens,
            remote.load.queued,
            load.queued,
            load.held,
            load.in_flight,
            self._paces[0],
            self._paces[1],
            self._bounds.ttft_ms,
            self._bounds.tpot_ms,
        )
        return local if is_local else remote
