"""Which workers have how much of a prompt cached.

Our workers report their blocks to the registry. NVIDIA's publish KV events, which Dynamo indexes.
"""

import asyncio
import contextlib
import logging

from msgspec import structs

from router.dispatch.messages import Prompt
from router.workers.registry import WorkerRegistry
from splitserve.config.deployment import Deployment
from splitserve.engine.block_hashes import block_hashes
from splitserve.errors import Unavailable
from splitserve.runtime.dynamo_adapter import Body, Runtime
from splitserve.runtime.dynamo_indexes import KvEventIndex
from splitserve.runtime.event_broker import start_event_broker
from splitserve.runtime.requests import read_request, token_view

_TICK_S = 0.2
_MATCH_S = 0.1  # after which a request goes on without Dynamo's index

_log = logging.getLogger(__name__)


class PrefixIndex:
    def __init__(self, deployment: Deployment, registry: WorkerRegistry) -> None:
        self._namespace = deployment.network.worker_namespace
        self._block_size = deployment.groups[-1].engine.block_size
        self._is_on = any(group.engine.prefix_caching for group in deployment.groups)
        self._registry = registry
        self._indexes: dict[str, KvEventIndex] = {}

    async def look_up(self, body: Body, prompt: Prompt) -> Prompt:
        """With the whole blocks that a cache could spare it: its last token is computed."""
        if not self._is_on:
            return prompt
        token_ids, salt = body["token_ids"], read_request(body).cache_salt
        size, tokens = self._block_size, token_view(token_ids)
        num_blocks = (len(tokens) - 1) // size
        hashes = block_hashes(token_ids, size, salt)[:num_blocks]
        indexed: dict[int, tuple[int, int]] = {}
        if self._indexes and num_blocks:
            whole = list(tokens[: num_blocks * size])
            with contextlib.suppress(TimeoutError, Unavailable):
                async with asyncio.timeout(_MATCH_S):
                    for index in [*self._indexes.values()]:
                        indexed |= await index.match(whole, salt)
        by_name = {f"{worker:x}": counts for worker, counts in indexed.items() if any(counts)}
        return structs.replace(prompt, hashes=b"".join(hashes), indexed=by_name)

    async def follow_kv_events(self, runtime: Runtime) -> None:
        """For NVIDIA's workers. A pool's index is made once it has a worker, as after a resplit."""
        if self._is_on:
            start_event_broker()
        pools = {
            "prefill": self._registry.prefill_workers,
            "backend": self._registry.decode_workers,
        }
        while True:
            for component, workers in pools.items():
                if self._is_on and component not in self._indexes and workers():
                    path = f"{self._namespace}.{component}.generate"
                    self._indexes[component] = await asyncio.to_thread(
                        KvEventIndex, runtime.endpoint(path), self._block_size
                    )
                    _log.info("following the KV events of %s", path)
            await asyncio.sleep(_TICK_S)
