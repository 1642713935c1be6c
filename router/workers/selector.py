"""Apply the routing policy to the workers that are usable now."""

import itertools
import time

from router.workers.handle import WorkerHandle
from router.workers.load import PromptWork
from router.workers.prefix_index import PromptBlocks
from splitserve.config.deployment import Bounds, Deployment, WorkerGroup
from splitserve.policy import routing

# The two latencies must be weighed against something, even if the user set no bounds.
_USUAL_BOUNDS = Bounds(ttft_ms=2000, tpot_ms=200)
# With no step costs, tokens to compute are all there is to go by.
_USUAL_TOKEN_MS = 0.1


class WorkerSelector:
    def __init__(self, deployment: Deployment) -> None:
        bounds, groups = deployment.bounds or _USUAL_BOUNDS, deployment.groups
        self._pools = routing.Pools(
            _pace(groups[0]),
            _pace(groups[-1]),
            deployment.layout.is_hybrid,
            bounds.ttft_ms,
            bounds.tpot_ms,
            bounds.percentile,
        )
        self._has_prefill = deployment.layout.prefill is not None
        self._prompt_turns, self._handoff_turns = itertools.count(), itertools.count()

    def expected_hits(
        self, blocks: PromptBlocks, prefills: list[WorkerHandle], decodes: list[WorkerHandle]
    ) -> tuple[int, int]:
        if not (blocks.hashes and decodes):
            return 0, 0
        return routing.expected_hits(self._pools, _view(blocks, prefills, decodes))

    def for_prompt(
        self,
        prompt_tokens: int,
        blocks: PromptBlocks,
        prefills: list[WorkerHandle],
        decodes: list[WorkerHandle],
    ) -> tuple[WorkerHandle, PromptWork]:
        """The worker that is to compute this prompt, from either pool."""
        prefills = prefills if self._has_prefill else []
        view = _view(blocks, prefills, decodes)
        turn = next(self._prompt_turns)
        index = routing.route_prompt(self._pools, view, prompt_tokens, turn)
        worker = (prefills + decodes)[index]
        worker.cached.note_sent(blocks.hashes)
        worker.last_turn = turn
        num_cached = view.cached[index]
        work_ms = routing.prompt_ms(self._pools, view, index, prompt_tokens)
        return worker, PromptWork(prompt_tokens - num_cached, num_cached, work_ms)

    def for_handoff(self, blocks: PromptBlocks, decodes: list[WorkerHandle]) -> WorkerHandle:
        view = _view(blocks, [], decodes)
        worker = decodes[routing.route_handoff(self._pools, view, next(self._handoff_turns))]
        worker.cached.note_sent(blocks.hashes)
        return worker


def _view(
    blocks: PromptBlocks, prefills: list[WorkerHandle], decodes: list[WorkerHandle]
) -> routing.Workers:
    workers = prefills + decodes
    loads = [worker.load for worker in workers]
    return routing.Workers(
        len(prefills),
        1000 * time.monotonic(),
        [load.queued for load in loads],
        [worker.prompts.due_ms for worker in workers],
        [worker.last_turn for worker in workers],
        [load.held for load in loads],
        [load.in_flight for load in loads],
        [*map(blocks.cached_tokens, workers)] if blocks.hashes else [0] * len(workers),
    )


def _pace(group: WorkerGroup) -> routing.Pace:
    max_num_tokens = group.engine.max_num_tokens
    if group.costs is None:
        return routing.Pace(0.0, _USUAL_TOKEN_MS, 0.0, 0.0, max_num_tokens)
    return routing.pace_of(group.costs, max_num_tokens)
