"""One worker, as the router sees it."""

import asyncio
import time
from dataclasses import dataclass, field

from router.workers.cached_blocks import CachedBlocks
from router.workers.load import Load
from router.workers.step_timers import DecodeTimer, PrefillTimer
from splitserve.policy.routing import PromptQueue
from splitserve.runtime.dynamo_adapter import EndpointClient
from splitserve.runtime.identity import Identity
from splitserve.runtime.messages import WorkerStatus


@dataclass(eq=False, slots=True)
class WorkerHandle:
    instance_id: int
    client: EndpointClient
    own: Load = field(default_factory=Load)  # from this router's requests
    others: Load | None = None  # from other routers', if there are any
    status: WorkerStatus | None = None  # its last heartbeat; NVIDIA's workers send none
    identity: Identity | None = None  # set while it is accepted
    is_refused: bool = False
    joined_at: float = field(default_factory=time.monotonic)
    heard_at: float = field(default_factory=time.monotonic)
    host_lag_ms: float = 0.0  # how late the router's own timers have been firing
    is_usable: bool = False
    avoid_until: float = 0.0
    deadlines: set[asyncio.Timeout] = field(default_factory=set)  # one for each open call
    prompts: PromptQueue = field(default_factory=PromptQueue)  # of this router
    last_turn: int = 0  # of the last prompt that it was sent
    cached: CachedBlocks = field(default_factory=CachedBlocks)
    prefill_timer: PrefillTimer = field(default_factory=PrefillTimer)
    decode_timer: DecodeTimer = field(default_factory=DecodeTimer)

    @property
    def load(self) -> Load:
        return self.own if self.others is None else self.own + self.others

    @property
    def has_just_failed(self) -> bool:
        return self.avoid_until > time.monotonic()

    def abort_calls(self) -> None:
        while self.deadlines:
            self.deadlines.pop().reschedule(0)
