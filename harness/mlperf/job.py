"""What passes between a trial and its load generator, which is a process of its own."""

from typing import Literal

import msgspec

from harness.mlperf.stream import Target
from splitserve.config.deployment import Bounds
from splitserve.config.spec import Spec

USER_CONF = "user.conf"
AUDIT_CONF = "audit.config"

Mode = Literal["performance", "accuracy", "test06"]


class Job(msgspec.Struct, frozen=True, kw_only=True):
    spec: Spec
    target: Target
    mode: Mode
    loadgen_model: str
    loadgen_scenario: str
    schedule_seed: int
    # The sample library: for each sample, the offset and size of its request in the open file
    # `bodies_fd`, and the length that its answer is forced to, or None.
    bodies_fd: int
    samples: list[tuple[int, int, int | None]]
    replay_s: list[float] | None  # issue sample i at this time, without LoadGen
    bounds: Bounds | None  # None when latency is not judged
    max_late: int | None  # give up once more queries than this are late
    max_streams: int | None  # hold further queries back; only when latency is not judged
    waits_when_busy: bool  # send a request again after HTTP 429 or 503
    tokenizes_text: bool  # the endpoint gives no token ids, and the log needs them
    stall_s: float


class Progress(msgspec.Struct, frozen=True, tag=True):
    elapsed_s: float
    num_done: int
    num_open: int
    num_late: int


class LatencyStats(msgspec.Struct, frozen=True):
    mean_ms: float
    p99_ms: float
    at_percentile_ms: float
    num_late: int


class ClientStats(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """The load generator's own count, which is all there is when LoadGen did not finish."""

    ending: Literal["finished", "hopeless", "failed", "refused"]
    failure: str = ""
    elapsed_s: float
    last_issued_done_s: float
    num_issued: int
    num_done: int
    num_tokens: int
    ttft: LatencyStats | None
    tpot: LatencyStats | None
    peak_open: int
    mean_open: float
    num_one_token: int  # answers that have no TPOT
    num_wrong_length: int  # answers that did not have the length they were forced to
    num_cached: int  # prompts that the server says it did not compute in full
    num_uncounted: int  # answers that came with neither token ids nor usage
    cpu_share: float
    lag_p99_ms: float  # how long work waited for the load generator's own loop
