"""One worker, as the router sees it."""

import asyncio
import time
from dataclasses import dataclass, field

from router.workers.cached_blocks import CachedBlocks
from router.workers.step_timers import DecodeTimer, PrefillTimer
from splitserve.policy.books import WorkerLoad
from splitserve.runtime.dynamo_adapter import EndpointClient
from splitserve.runtime.identity import Identity
from splitserve.runtime.messages import WorkerStatus

# How long a worker that failed a request is passed over, if any other will do.
_AVOID_S = 1.0


@dataclass(eq=False, slots=True)
class WorkerHandle:
    instance_id: int
    client: EndpointClient
    load: WorkerLoad = field(default_factory=WorkerLoad)  # the dispatcher's, if this router has it
    is_in_books: bool = False
    status: WorkerStatus | None = None  # its last heartbeat; NVIDIA's workers send none
    identity: Identity | None = None  # set while it is accepted
    is_refused: bool = False
    joined_at: float = field(default_factory=time.monotonic)
    heard_at: float = field(default_factory=time.monotonic)
    host_lag_ms: float = 0.0  # how late the router's own timers have been firing
    is_usable: bool = False
    avoid_until: float = 0.0
    deadlines: set[asyncio.Timeout] = field(default_factory=set)  # one for each open call
    cached: CachedBlocks = field(default_factory=CachedBlocks)
    prefill_timer: PrefillTimer = field(default_factory=PrefillTimer)
    decode_timer: DecodeTimer = field(default_factory=DecodeTimer)
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.name = f"{self.instance_id:x}"

    @property
    def has_just_failed(self) -> bool:
        return self.avoid_until > time.monotonic()

    def avoid(self) -> None:
        self.avoid_until = time.monotonic() + _AVOID_S

    def abort_calls(self) -> None:
        while self.deadlines:
            self.deadlines.pop().reschedule(0)
