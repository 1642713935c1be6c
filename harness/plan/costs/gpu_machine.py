"""A model on one kind of GPU, under one engine."""

import math
from dataclasses import dataclass

from harness.plan.costs.calibration import Correction
from harness.plan.costs.engine_rules import ENGINE_RULES, EngineRules
from harness.plan.costs.fitted import Constants, ModelKind, fitted
from harness.plan.costs.gpu_costs import gpu_costs
from harness.plan.costs.gpu_model import GpuModel
from harness.plan.costs.gpus import GPUS, Gpu
from harness.plan.costs.layers.layer import Placement
from harness.plan.costs.machines import Machine
from harness.plan.costs.states import STATE_RULES, States
from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.token_budget import BatchLimits
from splitserve.config.deployment import ExpertKernels
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.model_config import ModelConfig
from splitserve.config.spec import Link
from splitserve.config.worker_shape import RACK_DEVICES, WorkerShape, gpus_per_machine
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
        rate = self.gpu.link_gb_per_s(self.link or self._usual_link(layout))
        if len(kinds := {each.device or pool.device for each in layout.pools} - {None}) > 1:
            rate = min(GPUS[kind].network_gb_per_s for kind in kinds if kind)
        assert rate is not None
        # A hand-off uses as many links as the smaller of its two workers has tp ranks.
        rate *= min(each.tp for each in layout.pools) / worker.tp
        place = Placement(worker, self.engine.kernels, self.num_drafts, self.expert_kernels(pool))
        costs = gpu_costs(self.model, place, request, self.constants, rate)
        return self.correction.for_layout(layout).apply(costs)

    def expert_kernels(self, pool: Pool) -> ExpertKernels:
        return self._rules(pool.shape(self.device), pool.role).expert_kernels()

    def kv_fraction(self, pool: Pool, limits: BatchLimits, max_seq_len: int) -> float:
        """The usual one, or less if the engine's own accounting leaves more memory free."""
        rules = self._rules(pool.shape(self.device), pool.role)
        usual = min(super().kv_fraction(pool, limits, max_seq_len), rules.most_kv_fraction())
        spare = rules.spare_bytes(limits, self._working_bytes(pool, limits))
        free = max(self._free_bytes(pool, limits, max_seq_len), 1)
        return min(usual, max(math.floor(1000 * (1 - spare / free)) / 1000, 0))

    def kv_tokens(
        self, pool: Pool, limits: BatchLimits, request: MeanRequest, max_seq_len: int
    ) -> float | None:
        token_bytes = self.token_bytes(pool.shape(self.device), request)
        return pool.attention_dp * self._free_bytes(pool, limits, max_seq_len) / token_bytes

    def request_tokens(
        self, worker: WorkerShape, max_num_tokens: int, request: MeanRequest, length: int
    ) -> float:
        token_bytes = whole = self.model.kv_bytes_per_token(worker, 1)
        if self.engine.pools_windows:
            # Two steps may be in flight, and their tokens leave a window only afterwards.
            in_flight = 2 * max_num_tokens / worker.attention_dp
            windowed = self.model.kv_bytes_per_token(worker, length) + whole * in_flight / length
            token_bytes = min(whole, windowed)
            token_bytes += self.model.in_flight_bytes(worker) * min(in_flight / length, 1)
        return length * (token_bytes / self.token_bytes(worker, request))

    def token_bytes(self, worker: WorkerShape, request: MeanRequest) -> float:
        """The embedded engine keeps the KV that has left a sliding window."""
        return self.model.kv_bytes_per_token(worker, 1 if self.engine.is_embedded else request.held)

    def block_size_of(self, layout: Layout) -> int:
        rules, least = STATE_RULES[self.engine.kernels], self.block_size
        workers = (pool.shape(self.device) for pool in layout.pools)
        return max(
            least
            if self.model.fault(each)
            else rules.block_size(self.model, each, self.num_drafts, least)
            for each in workers
        )

    def states(self, pool: Pool, block_size: int, caches: bool, request: MeanRequest) -> States:
        """Compressed attention's windows and buffers are a state too, saved with every block."""
        worker, rules = pool.shape(self.device), STATE_RULES[self.engine.kernels]
        held_bytes, interval = self.model.state_bytes(worker), 0
        if not held_bytes:
            return States()
        if self.model.recurrent:
            held_bytes = rules.request_bytes(
                self.model, worker, block_size, caches, self.num_drafts
            )
            interval = rules.interval
        num_blocks = math.ceil(
            round(held_bytes / block_size / self.token_bytes(worker, request), 6)
        )
        return States(num_blocks, math.lcm(interval or 1, block_size), is_reserved=interval > 0)

    def pricing(self) -> dict[str, str]:
        return self.model.pricing(Placement(WorkerShape(self.device), self.engine.kernels))

    def memory_shares(
        self, worker: WorkerShape, num_kv_tokens: int, request: MeanRequest
    ) -> tuple[float, float] | None:
        kv_bytes = num_kv_tokens * self.token_bytes(worker, request)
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
        if untimed := [name for name, basis in self.pricing().items() if basis == "roofline"]:
            notes.append(
                f"No table times this model's {' or '.join(untimed)} on {self.device} at its "
                "precision, so that is priced by roofline."
            )
        if self.config.has_vision_tower:
            notes.append(
                f"Only text is planned: the memory and the time of {self.name}'s vision tower "
                "are not counted."
            )
        return notes

    def _rules(self, worker: WorkerShape, role: Role) -> EngineRules:
        rules = ENGINE_RULES[self.engine.kernels]
        return rules(self.config, self.model.experts, worker, role, self.num_drafts)

    def _usual_link(self, layout: Layout) -> Link:
        """Between the machines of a rack, small workers may have only the network."""
        spans = self.device in RACK_DEVICES and layout.num_devices > gpus_per_machine(self.device)
        if spans and not all(pool.shape(self.device).can_join_rack for pool in layout.pools):
            return "network"
        return self.gpu.usual_link(layout.num_devices)

    def _working_bytes(self, pool: Pool, limits: BatchLimits) -> float:
        working = self.model.working_bytes(pool.shape(self.device), *limits)
        if experts := self.model.experts:
            working += experts.exchange_bytes(self.expert_kernels(pool), limits.max_num_tokens)
        return working

    def _free_bytes(self, pool: Pool, limits: BatchLimits, max_seq_len: int) -> float:
        worker = pool.shape(self.device)
        taken = self.model.weight_bytes(worker) + self._working_bytes(pool, limits)
        taken += limits.max_batch_size / pool.attention_dp * max_seq_len * self.engine.table_bytes
        if self.model.experts and self.expert_kernels(pool).is_low_latency(pool.role):
            tokens = self._rules(worker, pool.role).low_latency_tokens(limits)
            taken += self.model.experts.low_latency_bytes(tokens)
        return max(self.gpu.memory_gb * 1e9 - taken, 0)

    def _fault(self, worker: WorkerShape) -> str | None:
        if worker.ep > 1 and self.config.is_dense:
            return f"spreads experts, and {self.name} has none"
        if worker.num_devices > MOST_GPUS_A_WORKER:
            return f"is more than the limit of {MOST_GPUS_A_WORKER} GPUs a worker"
        if worker.num_devices > self.gpu.domain and worker.num_devices % self.gpu.domain:
            return f"does not fill whole machines of {self.gpu.domain} x {worker.device}"
        return self.model.fault(worker) or self._rules(worker, Role.PREFILL).fault()
