"""Several routers, one view of load: each tells the others over NATS what it has sent where."""

import asyncio
import contextlib
import logging
import os
import time
import uuid

import msgspec
import nats
from nats.aio.msg import Msg

from router.workers.load import Load
from router.workers.registry import WorkerRegistry

_PERIOD_S = 0.05
_REPEAT_S = 1.0
_FORGET_S = 3.0

_log = logging.getLogger(__name__)


class _Share(msgspec.Struct, frozen=True):
    """Totals rather than changes, so that a lost message does no lasting harm."""

    router: str
    loads: dict[int, Load]


class SharedLoad:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._name = uuid.uuid4().hex
        self._others: dict[str, tuple[float, dict[int, Load]]] = {}

    @property
    def num_routers(self) -> int:
        return 1 + len(self._others)

    async def run(self, url: str, namespace: str) -> None:
        """While NATS is away, each router goes by its own requests alone."""
        client = await nats.connect(
            url,
            max_reconnect_attempts=-1,
            reconnect_time_wait=1,
            error_cb=_complain,
            # The variables from which Dynamo's own client takes them.
            user=os.environ.get("NATS_AUTH_USERNAME"),
            password=os.environ.get("NATS_AUTH_PASSWORD"),
            token=os.environ.get("NATS_AUTH_TOKEN"),
        )
        subject = f"{namespace}.load"
        await client.subscribe(subject, cb=self._receive)
        sent, sent_at = b"", 0.0
        while True:
            now = time.monotonic()
            loads = {worker.instance_id: worker.own for worker in self._registry}
            share = msgspec.msgpack.encode(_Share(self._name, loads))
            if client.is_connected and (share != sent or now - sent_at > _REPEAT_S):
                with contextlib.suppress(nats.errors.Error):
                    await client.publish(subject, share)
                sent, sent_at = share, now
            self._others = {
                name: heard for name, heard in self._others.items() if now - heard[0] < _FORGET_S
            }
            self._apply()
            await asyncio.sleep(_PERIOD_S)

    async def _receive(self, message: Msg) -> None:
        share = msgspec.msgpack.decode(message.data, type=_Share)
        if share.router != self._name:
            self._others[share.router] = (time.monotonic(), share.loads)
            self._apply()

    def _apply(self) -> None:
        for worker in self._registry:
            shares = (loads.get(worker.instance_id, Load()) for _, loads in self._others.values())
            worker.others = sum(shares, Load()) if self._others else None


async def _complain(error: Exception) -> None:
    _log.warning("NATS: %r", error)
