"""What a model costs, and how much of it fits, on one kind of device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from harness.plan.costs.calibration import Correction
from harness.plan.costs.states import States
from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.token_budget import BatchLimits
from splitserve.config.deployment import ExpertKernels
from splitserve.config.engines import EngineFacts
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.model_config import ModelConfig
from splitserve.config.spec import Device, DraftMethod, KvDtype, Weights
from splitserve.config.worker_shape import WorkerShape
from splitserve.policy.step_costs import StepCosts

# MLPerf's split submissions leave a prefill worker more room, for its transfer buffers.
_KV_FRACTION, PREFILL_KV_FRACTION = 0.95, 0.85


@dataclass(frozen=True, kw_only=True, eq=False)
class Machine(ABC):
    name: str  # the model's
    config: ModelConfig
    device: Device
    engine: EngineFacts
    weights: Weights
    kv_dtype: KvDtype | None
    block_size: int  # unless `block_size_of` enlarges it
    given_interval: int | None  # the tokens in a streamed chunk, unless the machine is to choose
    correction: Correction  # from a calibration
    host_cache_gb: float  # for each GPU, or for a worker on a CPU
    draft_method: DraftMethod

    @property
    @abstractmethod
    def most_limits(self) -> BatchLimits:
        """The most that is worth trying, for one attention-dp rank."""

    @property
    @abstractmethod
    def error(self) -> float:
        """The planner's own: layouts that are closer than this are too close to call."""

    @property
    @abstractmethod
    def edges(self) -> tuple[Correction, Correction]:
        """Applied to any step costs, these give the fast and slow edge of out-of-sample error."""

    @abstractmethod
    def worker_shapes(self) -> list[WorkerShape]:
        """Those that the model allows and that are worth searching, the smallest first."""

    @abstractmethod
    def costs(self, layout: Layout, pool: Pool, request: MeanRequest) -> StepCosts:
        """Raises BadInput for a worker shape that the model does not allow."""

    def expert_kernels(self, pool: Pool) -> ExpertKernels:
        return ExpertKernels()

    def kv_fraction(self, pool: Pool, limits: BatchLimits, max_seq_len: int) -> float:
        """The share of `kv_tokens` that a worker takes unless the user says. It may be 0."""
        return PREFILL_KV_FRACTION if pool.role is Role.PREFILL else _KV_FRACTION

    def kv_tokens(
        self, pool: Pool, limits: BatchLimits, request: MeanRequest, max_seq_len: int
    ) -> float | None:
        """The KV tokens that would fill a worker's memory, over all its attention-dp ranks.

        0 if the weights do not fit, and None if the worker has no such fixed limit.
        """
        return None

    @abstractmethod
    def request_tokens(
        self, worker: WorkerShape, max_num_tokens: int, request: MeanRequest, length: int
    ) -> float:
        """How many of those one request takes: its `length`, unless layers have windows."""

    @abstractmethod
    def token_bytes(self, worker: WorkerShape, request: MeanRequest) -> float:
        """What one of the pool's tokens takes on each device that holds a part of it."""

    def block_size_of(self, layout: Layout) -> int:
        """All of a layout's pools have the same, since the router and the hand-off need that."""
        return self.block_size

    def states(self, pool: Pool, block_size: int, caches: bool, request: MeanRequest) -> States:
        return States()

    def pricing(self) -> dict[str, str]:
        """For each kind of layer on a GPU, whether its time is from "tables" or by "roofline"."""
        return {}

    def host_blocks(self, worker: WorkerShape, block_size: int, request: MeanRequest) -> int:
        """Each GPU saves its own part of a block, even where the others have the same part."""
        block_bytes = block_size * self.token_bytes(worker, request)
        return int(self.host_cache_gb * 1e9 / block_bytes) * worker.attention_dp

    def memory_shares(
        self, worker: WorkerShape, num_kv_tokens: int, request: MeanRequest
    ) -> tuple[float, float] | None:
        """The shares of a GPU's whole memory that the weights and a worker's KV tokens take."""
        return None

    def stream_interval(self, request: MeanRequest) -> int:
        """The tokens in a streamed chunk that `costs` assumes."""
        return self.given_interval or 1

    @abstractmethod
    def limit_qps(self, request: MeanRequest) -> float:
        """What no schedule could exceed on one device."""

    @abstractmethod
    def notes(self) -> list[str]: ...
