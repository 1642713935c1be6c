"""Tell Dynamo's stock KV router which blocks this worker has, in vLLM's KV events.

Dynamo's publisher learns an event's tier only from a ZeroMQ socket, so the events go through one.
The router matches by tokens, and takes our hashes only as names.
"""

import asyncio
import itertools
import os
import time
import uuid
from array import array
from typing import Any

import msgspec
import zmq
from dynamo import _core as dynamo

from splitserve.engine.block_hashes import BlockHash, whole_pieces
from splitserve.engine.cache_feed import Tier
from splitserve.engine.sequence import Sequence


class KvEvents:
    def __init__(self, endpoint: Any, block_size: int) -> None:
        self._block_size = block_size
        self._numbers = itertools.count()
        # The packed tokens and the salt of each block in the pool, for when it is offloaded.
        self._contents: dict[BlockHash, tuple[bytes, str | None]] = {}
        address = f"ipc://@splitserve-kv-{uuid.uuid4().hex}"
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.XPUB)
        self._socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())  # events hold prompts
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.bind(address)
        # As NVIDIA's workers do, it keeps an index from which a router recovers what it missed.
        self._publisher = dynamo.KvEventPublisher(
            endpoint, kv_block_size=block_size, enable_local_indexer=True, zmq_endpoint=address
        )

    async def wait_for_publisher(self) -> None:
        """Events are lost until it has subscribed."""
        while not self._socket.poll(0):
            await asyncio.sleep(0.01)

    def stored(self, sequence: Sequence, start: int) -> None:
        size, hashes = self._block_size, sequence.hashes[: sequence.num_published]
        tokens, salt = sequence.tokens[start * size : len(hashes) * size], sequence.cache_salt
        blocks = whole_pieces(array("i", tokens).tobytes(), 4 * size)
        self._contents.update(zip(hashes[start:], ((each, salt) for each in blocks), strict=True))
        self._send_stored("GPU", hashes, start)

    def offloaded(self, hashes: list[BlockHash], start: int) -> None:
        self._send_stored("CPU", hashes, start)

    def removed(self, tier: Tier, hashes: list[BlockHash]) -> None:
        if tier == "GPU":
            for block_hash in hashes:
                del self._contents[block_hash]
        self._send(type="BlockRemoved", medium=tier, block_hashes=_names_of(hashes))

    def _send_stored(self, tier: Tier, hashes: list[BlockHash], start: int) -> None:
        blocks, salts = zip(*map(self._contents.__getitem__, hashes[start:]), strict=True)
        self._send(
            type="BlockStored",
            medium=tier,
            block_hashes=_names_of(hashes[start:]),
            parent_block_hash=_names_of([hashes[start - 1]])[0] if start else None,
            token_ids=array("i", b"".join(blocks)).tolist(),
            block_size=self._block_size,
            cache_salt=salts[0],
        )

    def _send(self, **event: object) -> None:
        """A topic, a number, and a batch: its time, its events and its rank."""
        batch = msgspec.msgpack.encode((time.time(), [event], 0))
        self._socket.send_multipart((b"", next(self._numbers).to_bytes(8), batch))


def _names_of(hashes: list[BlockHash]) -> list[int]:
    """The first eight bytes of each."""
    return memoryview(b"".join(hashes)).cast("q")[::2].tolist()
