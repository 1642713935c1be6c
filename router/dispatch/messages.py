"""What a router tells the dispatcher about its requests, and what it is answered.

`number` names one attempt at a request, among those of the router that sends the message.
"""

import msgspec


class Prompt(msgspec.Struct, frozen=True, array_like=True):
    num_tokens: int
    tenant: str = ""
    priority: int = 0
    hashes: bytes = b""  # of its whole blocks, joined
    # Blocks by worker, as Dynamo's index has them: with those in host memory, and without.
    indexed: dict[str, tuple[int, int]] = {}


class _Event(msgspec.Struct, frozen=True, array_like=True, tag=True):
    number: int


class Arrived(_Event, frozen=True):
    prompt: Prompt
    is_admitted: bool = False  # it may not be refused
    is_local: bool = False  # it may not go to a prefill worker


class Restored(_Event, frozen=True):
    """It left the queue of a router that has since stopped dispatching."""

    prompt: Prompt
    decode_worker: str | None


class Prefilled(_Event, frozen=True):
    pass


class HandingOff(_Event, frozen=True):
    """Asks for a decode worker, in place of any that it has."""


class Generated(_Event, frozen=True):
    num_tokens: int


class Failed(_Event, frozen=True):
    worker: str


class Left(_Event, frozen=True):
    answer_tokens: int  # 0 unless its answer ended


Event = Arrived | Restored | Prefilled | HandingOff | Generated | Failed | Left


class Decision(msgspec.Struct, frozen=True, array_like=True):
    """The answer to `Arrived` or `HandingOff`. With neither worker nor refusal, none is usable."""

    number: int
    worker: str | None = None
    num_cached: int = 0
    refusal: str | None = None  # its reason
    num_on_host: int = 0  # of the cached tokens


class Exchange(msgspec.Struct, frozen=True):
    """From a router to the one that dispatches. Without events, it opens a stream of decisions."""

    session: str
    events: list[Event] = []
