"""What Dynamo knows of workers: the blocks in NVIDIA's, by their KV events, and model cards."""

from typing import Any

from dynamo import _core as dynamo

from splitserve.errors import Unavailable


class KvEventIndex:
    def __init__(self, endpoint: Any, block_size: int) -> None:
        """Of the workers that serve one endpoint. One must be there: its card says how to hash."""
        # If that is a decode worker, Dynamo follows no events unless the pool might also prefill.
        settings = dynamo.KvRouterConfig(router_event_threads=1, conditional_disagg_enabled=True)
        self._router = dynamo.KvRouter(endpoint, block_size, settings)

    async def match(self, token_ids: list[int], salt: str | None) -> dict[int, tuple[int, int]]:
        """By instance id, the prompt's first blocks that a worker's best rank has.

        They are counted with those in host memory, and then without.
        """
        try:
            scores = await self._router.get_overlap_scores(
                token_ids, include_shared=False, cache_namespace=salt
            )
        except Exception as error:  # the bindings raise nothing narrower
            raise Unavailable(str(error)) from error
        matched: dict[int, tuple[int, int]] = {}
        for rank in scores["workers"]:
            worker_id, counts = (
                rank["worker_id"],
                (rank["host_pinned_blocks"], rank["device_blocks"]),
            )
            matched[worker_id] = max(matched.get(worker_id, counts), counts)
        return matched


class ModelCards:
    def __init__(self, endpoint: Any) -> None:
        """Of one endpoint's workers. This subscriber is the only class that shows Python cards."""
        self._subscriber = dynamo.FpmEventSubscriber(endpoint)
        self._subscriber.start_tracking()

    def by_instance(self) -> dict[int, str]:
        """Each card is JSON."""
        return {int(key): card for key, card in self._subscriber.get_model_cards().items()}
