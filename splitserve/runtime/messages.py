"""What our processes tell one another, beside requests and tokens."""

import msgspec

from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.layout import Role
from splitserve.runtime.identity import Identity, difference
from splitserve.runtime.transfer import PeerInfo
from splitserve.traffic.verdict import Traffic
from splitserve.traffic.window import Recent


class Fingerprint(msgspec.Struct, frozen=True, kw_only=True):
    """What two workers must share for one to use the other's KV."""

    block_size: int
    kv_dtype: str
    block_bytes: int
    weights: str
    weights_digest: str

    def as_identity(self) -> Identity:
        return {name: str(getattr(self, name)) for name in self.__struct_fields__}

    def difference(self, expected: "Fingerprint") -> str | None:
        return difference(self.as_identity(), expected.as_identity(), "the other workers'")


class KvLease(msgspec.Struct, frozen=True, kw_only=True):
    """Our `disaggregated_params`: where a prompt's KV waits, and the token that follows it."""

    lease_id: str
    prefill_id: int
    blocks: tuple[int, ...]
    first_token: int


class Claim(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A decode worker takes over a hand-off. The prefill worker checks every field."""

    handoff: KvLease
    prompt_checksum: int
    fingerprint: Fingerprint
    decode_id: int
    wants_peer: bool


class Renewal(msgspec.Struct, frozen=True, tag=True):
    lease_ids: tuple[str, ...]
    decode_id: int


class Release(msgspec.Struct, frozen=True):
    """Ends a lease that `decode_id` has claimed, or that nobody has."""

    lease_id: str
    decode_id: int | None = None


class LeaseAnswer(msgspec.Struct, frozen=True):
    refusal: str | None = None
    peer: PeerInfo | None = None


class StatusQuery(msgspec.Struct, frozen=True):
    repeat: bool = False  # answer again and again, as a heartbeat
    refusal: str | None = None  # why the router will never use this worker
    follows_cache: bool = False  # answer with `CacheChanges` instead, for as long as the call lasts
    held_off: int = 0  # to a router: what this frontend has refused since it last told one


class CacheChanges(msgspec.Struct, frozen=True, kw_only=True):
    """The blocks that one of a worker's tiers has gained or lost since its last message.

    A call begins with all that it holds. Hashes are joined, and none is in both fields.
    """

    on_host: bool = False
    stored: bytes = b""
    removed: bytes = b""


class WorkerStatus(msgspec.Struct, frozen=True, kw_only=True):
    """A counter is None if the worker does not keep it, or did not answer."""

    role: Role
    pid: int | None
    name: str = ""
    state: str = "ready"  # or starting, draining, stalled, silent or down
    restarts: int = 0
    devices: tuple[str, ...] = ()
    instance_id: int | None = None
    in_flight: int | None = None
    queued: int | None = None
    blocks_total: int | None = None
    blocks_free: int | None = None  # those that are only cached included
    blocks_cached: int | None = None  # free, but holding a prefix that may be reused
    host_blocks_total: int | None = None
    host_blocks_cached: int | None = None
    leases: int | None = None
    transfers: int | None = None  # under way
    kv_bytes_received: int | None = None
    transfers_done: int | None = None
    transfer_s: float | None = None
    handoffs_refused: int | None = None
    transfers_failed: int | None = None
    leases_expired: int | None = None
    preemptions: int | None = None
    prompt_tokens: int | None = None  # of the prompts that ran here, and not of hand-offs
    cached_tokens: int | None = None  # those of them that either tier had
    host_cached_tokens: int | None = None  # those of them that came from host memory
    prefill_tokens: int | None = None  # computed here, recomputation included
    generated_tokens: int | None = None
    step_s: float | None = None
    fingerprint: Fingerprint | None = None
    identity: Identity | None = None  # the rest of what the router compares when it joins


class StageTimes(msgspec.Struct, frozen=True, kw_only=True):
    """Where one request's time went."""

    route_ms: float  # until the first token, outside the worker that computed it
    queue_ms: float
    prefill_ms: float
    handoff_ms: float  # from the first token until decode has the KV
    decode_ms: float

    def as_dict(self) -> dict[str, float]:
        return {name: round(getattr(self, name), 3) for name in self.__struct_fields__}


class StageTotals(msgspec.Struct, kw_only=True):
    """Time by stage, summed over `num_requests` finished requests."""

    num_requests: int = 0
    route_ms: float = 0.0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    handoff_ms: float = 0.0
    decode_ms: float = 0.0

    def add(self, times: StageTimes) -> None:
        self.num_requests += 1
        for name in times.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(times, name))


class RouterStatus(msgspec.Struct, frozen=True, kw_only=True):
    in_flight: int
    # These four are of all routers, from the one that dispatches for them. The others give 0.
    waiting: int = 0  # requests in the queue
    queued_tokens: int
    held_tokens: int
    num_routers: int
    prefill_workers: int  # those that are given requests
    decode_workers: int
    refused_workers: tuple[str, ...]  # why each was
    arrivals: int = 0  # valid requests, also those that were then refused
    arrived_prompt_tokens: int = 0
    completed: int
    answer_tokens: int = 0  # of the completed
    migrations: int
    local_prefills: int
    refusals: dict[str, int]
    stages: StageTotals | None
    # Each pool's recent step times over the planned ones. None without that pool, or step costs.
    prefill_slowdown: float | None = None
    decode_slowdown: float | None = None
    warnings: tuple[str, ...] = ()  # for an operator: hand-offs far slower than planned


class ProcessStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    pid: int | None
    state: str
    restarts: int


class DeploymentStatus(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    model: str
    layout: str
    backend: str
    basis: str
    url: str | None
    pid: int  # the supervisor's
    ready: bool
    workers: tuple[WorkerStatus, ...]
    processes: tuple[ProcessStatus, ...]  # the frontends and the routers
    router: RouterStatus | None
    traffic: Traffic | None = None
    groups: tuple[WorkerGroup, ...] = ()  # the settings in force, as in a plan's row
    replicas: int = 1
    notes: tuple[str, ...] = ()  # of the plan, in the answer to a resplit

    @property
    def stages(self) -> StageTotals | None:
        return self.router.stages if self.router else None


class Poll(msgspec.Struct, frozen=True):
    """From the supervisor to a child, which answers with a `Report`."""

    deployment: Deployment | None = None  # in a resplit, the new one


class Report(msgspec.Struct, frozen=True, kw_only=True):
    ready: bool
    in_flight: int = 0
    worker: WorkerStatus | None = None
    router: RouterStatus | None = None
    recent: Recent | None = None
    held_off: int = 0  # requests that a frontend refused without asking its router
