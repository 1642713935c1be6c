"""The messages between a trial and its load generator, which is a process of its own."""

from typing import Literal

import msgspec

from harness.mlperf.endpoint import Endpoint
from harness.mlperf.stream import Target
from splitserve.config.deployment import Bounds
from splitserve.config.spec import Spec

USER_CONF = "user.conf"
AUDIT_CONF = "audit.config"

Mode = Literal["performance", "accuracy", "test06"]
# "hopeless": stopped once it could no longer be valid. "refused": a request was rejected as bad.
RunEnd = Literal["finished", "hopeless", "failed", "refused"]
# After HTTP 429 or 503: end the run, drop the query and go on, or send it again.
WhenBusy = Literal["stop", "drop", "retry"]


class StoredBody(msgspec.Struct, frozen=True, array_like=True):
    """Where one sample's request is in the file of bodies."""

    offset: int
    size: int
    forced_tokens: int | None  # the answer's length, under `ignore_eos`
    # A made-up prompt is stored without its first tokens, which are drawn anew for each request.
    num_fresh_tokens: int = 0
    prompt_at: int = 0  # where in the body they go


class Bodies(msgspec.Struct, frozen=True, tag=True):
    """Every request of a run, encoded beforehand in an open file."""

    fd: int
    samples: list[StoredBody]
    fresh_tokens: list[bytes]  # to draw from, each as it is written in a body


class Composition(msgspec.Struct, frozen=True, tag=True):
    """What requests are made of as they are sent: the workload, pickled in an open file."""

    fd: int
    rows: list[int]  # of each sample
    endpoint: Endpoint
    vocab_size: int
    are_turns: bool  # of sessions, each of which is sent once


class ClosedLoop(msgspec.Struct, frozen=True):
    """Each client sends its next query when its last is answered, until both minimums are met."""

    concurrency: int
    min_queries: int
    min_duration_s: float


class SessionTurns(msgspec.Struct, frozen=True, kw_only=True):
    """When a closed loop of sessions sends each sample. `Turns` gives the rule."""

    follows: list[int]
    pauses_s: list[float]
    lasts: frozenset[int]
    num_primers: int
    settle_s: float


class Job(msgspec.Struct, frozen=True, kw_only=True):
    spec: Spec
    target: Target
    mode: Mode
    loadgen_model: str
    loadgen_scenario: str
    schedule_seed: int
    num_samples: int
    bodies: Bodies | Composition
    # With either of these, the queries are issued without LoadGen.
    replay_s: list[float] | None  # when to issue each sample
    closed_loop: ClosedLoop | None
    turns: SessionTurns | None  # if the closed loop's clients are sessions
    bounds: Bounds | None  # None when latency is not judged
    max_late: int | None  # give up once more queries than this are late
    max_streams: int | None  # hold further queries back; only when latency is not judged
    when_busy: WhenBusy
    tokenizes_text: bool  # the endpoint gives no token ids, and the log needs them
    stall_s: float


class Progress(msgspec.Struct, frozen=True, tag=True):
    elapsed_s: float
    num_done: int
    num_open: int
    num_late: int
    num_refused: int
    is_draining: bool  # the last query has been sent
    is_warming: bool  # sessions are filling the caches, and nothing is judged yet


class LatencyStats(msgspec.Struct, frozen=True, kw_only=True):
    mean_ms: float
    median_ms: float
    p90_ms: float
    p99_ms: float
    max_ms: float
    at_percentile_ms: float  # the percentile that the bounds apply to
    num_late: int


class ClientStats(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """The load generator's own figures, which are all there is when LoadGen wrote no summary."""

    ending: RunEnd
    failure: str = ""
    corrections: str = ""  # which latencies were not what they seemed
    # Times run from the first query.
    elapsed_s: float
    last_issued_s: float
    last_issued_done_s: float  # when the query issued last was answered
    last_done_s: float
    closed_s: float  # when it was known that no further query would be issued
    num_issued: int
    num_done: int
    num_tokens: int
    num_refused: int  # queries that got HTTP 429 or 503
    first_refusal: str
    num_good: int  # answers within both bounds
    num_good_in_second_half: int  # those issued in the second half of the time to `last_issued_s`
    ttft: LatencyStats | None
    tpot: LatencyStats | None
    latency: LatencyStats | None  # of the whole answer
    mean_tail_ms: float  # from an answer's last token to the end of its stream
    peak_open: int
    mean_open: float
    num_one_token: int  # answers that have no TPOT
    num_wrong_length: int  # answers that did not have the length they were forced to
    num_cached: int  # prompts that the server says it did not compute in full
    cache_hit_rate: float | None  # the share of prompt tokens; None if `usage` does not say
    num_lost_context: int  # turns that found less than half of their session's context cached
    num_uncounted: int  # answers that came with neither token ids nor usage
    cpu_share: float
    lag_p99_ms: float  # how long work waited for the load generator's own event loop
