"""A model on one kind of GPU, under one engine."""

from dataclasses import dataclass

from harness.plan.costs.calibration import Correction
from harness.plan.costs.fitted import Constants, ModelKind, fitted
from harness.plan.costs.gpu_costs import gpu_costs
from harness.plan.costs.gpu_model import GpuModel
from harness.plan.costs.gpus import GPUS, Gpu
from harness.plan.costs.layers.layer import Placement
from harness.plan.costs.machines import Machine
from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.token_budget import BatchLimits
from splitserve.config.layout import Layout, Pool
from splitserve.config.model_config import ModelConfig
from splitserve.config.spec import Link
from splitserve.config.worker_shape import WorkerShape
from splitserve.errors import BadInput
from splitserve.policy.step_costs import StepCosts

MOST_GPUS_A_WORKER = 72
_SIZES = (1, 2, 4, 8, 16, 32, 64)
_MOST_TP = 16  # beyond this the all-reduce costs more than tensor parallelism saves
_CRAMPED = 0.75  # weights that take this share of the memory leave too little for the KV
_TOO_CLOSE = {"dense": 0.05, "experts": 0.10}


def kind_of(config: ModelConfig) -> ModelKind:
    return "dense" if config.is_dense else "experts"


@dataclass(frozen=True, kw_only=True, eq=False)
class GpuMachine(Machine):
    model: GpuModel
    constants: Constants
    link: Link | None  # what carries the KV, if not the usual
    num_drafts: int
    tokens_a_step: float

    @property
    def gpu(self) -> Gpu:
        return GPUS[self.device]

    @property
    def most_limits(self) -> BatchLimits:
        return BatchLimits(16384, 4096)

    @property
    def error(self) -> float:
        return _TOO_CLOSE[kind_of(self.config)]

    @property
    def edges(self) -> tuple[Correction, Correction]:
        fast, slow = fitted().edges[kind_of(self.config)][self.engine.kernels]
        return Correction.of(fast), Correction.of(slow)

    def worker_shapes(self) -> list[WorkerShape]:
        """Tensor parallelism syncs twice a layer, so it crosses the network only if it must."""
        device, domain = self.device, self.gpu.domain
        one_domain = WorkerShape(device, min(domain, _MOST_TP))
        is_cramped = self.model.weight_bytes(one_domain) > _CRAMPED * self.gpu.memory_gb * 1e9
        shapes = []
        for size in _SIZES:
            spreads = size > 1 and not self.config.is_dense
            spreads &= self.config.num_routed_experts % size == 0
            if size <= one_domain.tp or is_cramped:
                shapes += [WorkerShape(device, size)] + [WorkerShape(device, size, size)] * spreads
            if spreads and (size <= domain or self.gpu.nvlink_gb_per_s or is_cramped):
                shapes.append(WorkerShape(device, 1, size, size))
        return [shape for shape in shapes if not self._fault(shape)]

    def costs(self, layout: Layout, pool: Pool, request: MeanRequest) -> StepCosts:
        worker = pool.shape(self.device)
        if fault := self._fault(worker):
            allowed = ", ".join(each.suffix or "tp1" for each in self.worker_shapes())
            raise BadInput(f"layout {layout}: {worker.suffix or 'tp1'} {fault}; use {allowed}")
        rate = self.gpu.link_gb_per_s(self.link or self.gpu.usual_link(layout.num_devices))
        if len(kinds := {each.device or pool.device for each in layout.pools} - {None}) > 1:
            rate = min(GPUS[kind].network_gb_per_s for kind in kinds if kind)
        assert rate is not None
        # A hand-off uses as many links as the smaller of its two workers has tp ranks.
        rate *= min(each.tp for each in layout.pools) / worker.tp
        place = Placement(worker, self.engine.kernels, self.num_drafts)
        costs = gpu_costs(self.model, place, request, self.constants, rate)
        return self.correction.for_layout(layout).apply(costs)

    def kv_tokens(
        self, worker: WorkerShape, limits: BatchLimits, request: MeanRequest, max_seq_len: int
    ) -> float | None:
        entries = limits.max_batch_size / worker.attention_dp * max_seq_len
        free_bytes = self.model.free_bytes(worker, *limits)
        free_bytes = max(free_bytes - entries * self.engine.table_bytes, 0)
        return worker.attention_dp * free_bytes / self._token_bytes(worker, request)

    def request_tokens(
        self, worker: WorkerShape, max_num_tokens: int, request: MeanRequest, length: int
    ) -> float:
        token_bytes = whole = self.model.kv_bytes_per_token(worker, 1)
        if self.engine.pools_windows:
            # Two steps may be in flight, and their tokens leave a window only afterwards.
            in_flight = 2 * max_num_tokens / worker.attention_dp
            windowed = self.model.kv_bytes_per_token(worker, length) + whole * in_flight / length
            token_bytes = min(whole, windowed)
        return length * (token_bytes / self._token_bytes(worker, request))

    def memory_shares(
        self, worker: WorkerShape, num_kv_tokens: int, request: MeanRequest
    ) -> tuple[float, float] | None:
        kv_bytes = num_kv_tokens * self._token_bytes(worker, request)
        memory = self.gpu.memory_gb * 1e9
        return self.model.weight_bytes(worker) / memory, kv_bytes / worker.attention_dp / memory

    def limit_qps(self, request: MeanRequest) -> float:
        """A kept draft saves a read of the KV, though none of the arithmetic."""
        return self.model.limit_qps(self.gpu, request, self.tokens_a_step)

    def notes(self) -> list[str]:
        notes = []
        if self.engine.is_embedded:
            notes.append(
                "On a GPU the embedded engine is planned with TensorRT-LLM's kernel times."
            )
        if (self.device, self.engine.kernels) not in fitted().checked:
            notes.append(
                f"No published result of {self.engine.kernels} on {self.device} was fitted: it "
                "has its own kernel tables, and the constants that all GPUs share."
            )
        return notes

    def _token_bytes(self, worker: WorkerShape, request: MeanRequest) -> float:
        """The embedded engine keeps the KV that has left a sliding window."""
        return self.model.kv_bytes_per_token(worker, 1 if self.engine.is_embedded else request.held)

    def _fault(self, worker: WorkerShape) -> str | None:
        if worker.ep > 1 and self.config.is_dense:
            return f"spreads experts, and {self.name} has none"
        if worker.num_devices > MOST_GPUS_A_WORKER:
            return f"is more than the limit of {MOST_GPUS_A_WORKER} GPUs a worker"
        if worker.num_devices > self.gpu.domain and worker.num_devices % self.gpu.domain:
            return f"does not fill whole machines of {self.gpu.domain} x {worker.device}"
        return self.model.fault(worker)
