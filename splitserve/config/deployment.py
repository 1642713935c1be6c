"""A deployment with every choice made. `deploy/` and each child process read only this."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.spec import (
    BackendName,
    Device,
    DraftMethod,
    KvDtype,
    RequestPlane,
    RouterKind,
    StockMode,
    Weights,
)
from splitserve.config.worker_shape import WorkerShape
from splitserve.policy.step_costs import StepCosts

Basis = Literal["measured", "emulated", "predicted"]
# What a model has that an engine must be told of.
Trait = Literal["state", "latent", "block-sparse", "compressed", "vision", "stretched context"]
LOW_LATENCY_TOKENS = 1024


class Bounds(msgspec.Struct, frozen=True):
    ttft_ms: float
    tpot_ms: float
    percentile: float = 99.0


class Scheduling(msgspec.Struct, frozen=True, kw_only=True):
    """Where engines' schedulers differ. The defaults are the embedded engine's."""

    # Decodes wait while there is a prompt to compute, instead of sharing its steps.
    prefill_first: bool = False
    # The next step is scheduled while one runs, so a hand-off is noticed one step later.
    overlaps_steps: bool = False
    # Decode is not given prefill's token, and samples the first one itself in its first step.
    resamples_first_token: bool = False


class ExpertKernels(msgspec.Struct, frozen=True):
    """How a worker runs a model's experts. None leaves a choice to the engine."""

    # How attention-dp ranks bring tokens to the experts. `gather` gives every GPU all of them.
    exchange: Literal["gather", "all_to_all", "deepep"] | None = None
    gemm: Literal["cutlass", "trtllm_gen", "cutedsl", "deepgemm"] | None = None

    def is_low_latency(self, role: Role) -> bool:
        """DeepEP decodes in a mode that takes at most `LOW_LATENCY_TOKENS` from a rank."""
        return self.exchange == "deepep" and role is not Role.PREFILL


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Counts are the whole worker's, also where attention-dp divides them among its GPUs."""

    max_batch_size: int
    max_num_tokens: int
    # For a model with no plan, if the user gave neither count above. NVIDIA's engines are then
    # told neither and choose their own, and the counts are only the router's estimate of those.
    engine_chooses_limits: bool = False
    max_seq_len: int
    # For a model with no plan, if that is its whole context: vLLM may lower it to what fits.
    engine_fits_context: bool = False
    block_size: int
    # Our engines allocate `num_blocks`. NVIDIA's are told `kv_fraction`, the share of the memory
    # that the weights leave, which it was predicted from.
    num_blocks: int
    kv_fraction: float = 0.9
    # What one request takes of `num_blocks` beside its tokens' KV, for layers that keep a state.
    state_blocks: int = 0
    # A prefix hit ends at a multiple of this many tokens, where a state was saved. 0: at any block.
    state_interval: int = 0
    # The tier of host memory: what the engine is told for each GPU, and the blocks that it holds.
    host_cache_gb: float = 0.0
    host_blocks: int = 0
    # Shares of one GPU's whole memory that the plan gives to the weights and to the KV pool.
    weights_share: float | None = None
    kv_share: float | None = None
    experts: ExpertKernels = ExpertKernels()
    scheduling: Scheduling = Scheduling()
    stream_interval: int = 1
    prefix_caching: bool = False
    kv_dtype: KvDtype | None = None  # None follows the weights
    num_drafts: int = 0
    draft_method: DraftMethod = "mtp"
    acceptance: float = 0.0  # the chance that each further draft is kept
    # The user's further settings of the engine.
    extra: dict[str, Any] = {}

    @property
    def tokens_per_step(self) -> float:
        """What a decoding request gains in the average step."""
        return sum(self.acceptance**kept for kept in range(self.num_drafts + 1))


class PlannedLoad(msgspec.Struct, frozen=True, kw_only=True):
    """What one replica was planned for: a rate, open sessions, or a closed loop's requests."""

    qps: float = 0.0
    concurrency: int = 0
    sessions: int = 0
    shared_tokens: int = 0  # the head that those sessions' prompts have in common
    answer_tokens: float = 256.0  # the mean, until the router has seen answers end
    # What `status` compares the traffic with.
    prompt_tokens: float | None = None
    hit_rate: float | None = None
    # Stored files may have these limits of an earlier admission rule. They are kept, and not used.
    slow_burst: float | UnsetType = UNSET
    fast_burst: float | UnsetType = UNSET
    ttft_limit_ms: float | UnsetType = UNSET
    tpot_limit_ms: float | UnsetType = UNSET
    ttft_ceiling_ms: float | UnsetType = UNSET
    tpot_ceiling_ms: float | UnsetType = UNSET


class WorkerGroup(msgspec.Struct, frozen=True, kw_only=True):
    """A pool of the layout, with the settings that all its workers share."""

    pool: Pool
    engine: EngineSettings
    costs: StepCosts | None = None  # None for a model or device that cannot be planned
    # Of the generating pool: the first token is sent only when its worker has the KV.
    holds_first_token: bool = False
    admission: PlannedLoad | None = None  # of the generating pool; None if not planned

    @property
    def rank_engine(self) -> EngineSettings:
        """The settings of one attention-dp rank, which has its own requests and KV.

        Its budget holds a token and the drafts of every request in its batch.
        """
        engine, num_ranks, num_fed = self.engine, self.pool.attention_dp, 1 + self.engine.num_drafts
        num_tokens = max(-(-engine.max_num_tokens // num_ranks), num_fed)
        return msgspec.structs.replace(
            engine,
            max_batch_size=min(-(-engine.max_batch_size // num_ranks), num_tokens // num_fed),
            max_num_tokens=num_tokens,
            num_blocks=engine.num_blocks // num_ranks,
            host_blocks=engine.host_blocks // num_ranks,
        )


class Network(msgspec.Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 8000
    no_auth: bool = False
    share_cache_between_users: bool = False
    frontends: int = 1
    routers: int = 1
    etcd: str | None = None
    nats: str | None = None
    request_plane: RequestPlane = "tcp"
    advertise: str | None = None
    namespace: str = "splitserve"

    @property
    def worker_namespace(self) -> str:
        return f"{self.namespace}-pool"

    @property
    def router_namespace(self) -> str:
        return f"{self.namespace}-front"


class Deadlines(msgspec.Struct, frozen=True, kw_only=True):
    heartbeat_s: float = 0.5
    silence_s: float = 3.0  # without a heartbeat, before the router goes around a worker
    frozen_s: float = 8.0  # without an answer, before a process is restarted
    hung_s: float = 120.0  # the same for an NVIDIA engine whose canary fails; see `Backend.hung_s`
    call_s: float = 2.0  # for a prefill worker to answer a claim, renewal or release
    read_s: float = 10.0  # for a transfer
    lease_s: float = 10.0  # before a lease that nobody renews is swept
    vacancy_s: float = 30.0  # for a request to wait when no decode worker is left
    drain_s: float = 30.0


class Deployment(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    backend: BackendName
    model: str  # the name that clients use
    # A hub id or folder. In a deployment that is about to run it is a local folder, which for
    # the emulated backend holds only a config and a tokenizer.
    checkpoint: str
    draft_model: str | None = None  # a hub id or folder, as `checkpoint`
    weights: Weights
    has_sliding_window: bool = False  # some layers keep only a window of KV
    traits: tuple[Trait, ...] = ()
    device: Device
    num_devices: int  # of one replica
    replicas: int = 1
    groups: tuple[WorkerGroup, ...]  # prefill first, if there is one
    bounds: Bounds | None = None  # None when the user gave none and the model has none
    # Dynamo's parsers by name, or "none". None chooses from the chat template.
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    router: RouterKind = "splitserve"
    stock_mode: StockMode = "round-robin"
    stock_settings: dict[str, Any] = {}  # of Dynamo's `KvRouterConfig`
    network: Network = Network()
    max_queued: int = 1024
    deadlines: Deadlines = Deadlines()
    worker_python: str | None = None
    # A benchmark measures this layout or fails: nothing is shed, restarted or worked around.
    benchmark: bool = False

    @property
    def layout(self) -> Layout:
        return Layout(self.groups[0].pool if len(self.groups) > 1 else None, self.groups[-1].pool)

    @property
    def max_seq_len(self) -> int:
        return min(group.engine.max_seq_len for group in self.groups)

    @property
    def routes_by_cache(self) -> bool:
        """Whether the router reads which blocks the workers have cached."""
        can_follow = self.router == "splitserve" or self.stock_mode in ("kv", "kv-conditional")
        return can_follow and any(group.engine.prefix_caching for group in self.groups)

    def device_of(self, group: WorkerGroup) -> Device:
        return group.pool.device or self.device

    def shape(self, group: WorkerGroup) -> WorkerShape:
        return group.pool.shape(self.device)

    def kv_dtype(self, group: WorkerGroup) -> KvDtype:
        return group.engine.kv_dtype or ("fp8" if self.weights in ("nvfp4", "fp8") else "bf16")

    def group(self, role: Role) -> WorkerGroup:
        return next(group for group in self.groups if group.pool.role is role)
