"""The load on a worker, in the terms of the routing policy."""

import msgspec


class PromptWork(msgspec.Struct, frozen=True, gc=False):
    """A prompt that a worker is to compute, as far as the router knows its cache."""

    num_tokens: int = 0
    num_cached: int = 0  # before those
    work_ms: float = 0.0


NO_PROMPT = PromptWork()


class Load(msgspec.Struct, array_like=True, gc=False):
    queued: int = 0  # tokens of the prompts that it has yet to answer
    held: int = 0  # tokens of the requests that it generates for
    in_flight: int = 0  # requests

    def __add__(self, other: "Load") -> "Load":
        return Load(
            self.queued + other.queued, self.held + other.held, self.in_flight + other.in_flight
        )
