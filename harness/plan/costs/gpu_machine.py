"""A model on one kind of GPU, under one engine."""

import contextlib

from harness.models import PRESETS, kv_dtype_of, recorded_quantization, weights_of
from harness.plan.costs.architectures import usual_quantization
from harness.plan.costs.calibration import Correction
from harness.plan.costs.fitted import ModelKind, acceptance_of, fitted
from harness.plan.costs.gpu_costs import gpu_costs
from harness.plan.costs.gpu_model import GpuModel
from harness.plan.costs.gpus import GPUS
from harness.plan.costs.layers.layer import Placement
from harness.plan.costs.steady import Shape, tokens_a_step
from splitserve.config.engines import ENGINES
from splitserve.config.layout import Layout, Pool
from splitserve.config.model_config import ModelConfig, UnsupportedModel
from splitserve.config.spec import Spec
from splitserve.config.worker_shape import WorkerShape
from splitserve.errors import BadInput
from splitserve.policy.step_costs import StepCosts

MOST_GPUS_A_WORKER = 72
_SIZES = (1, 2, 4, 8, 16, 32, 64)
_MOST_SLICES = 16  # beyond this the all-reduce costs more than slicing saves
_CRAMPED = 0.75  # weights that take this share of the memory leave too little for the KV
_TOO_CLOSE = {"dense": 0.05, "experts": 0.10}


def model_of(spec: Spec, config: ModelConfig) -> GpuModel:
    """At the checkpoint's own precision; or, with another `--weights`, as such a one would be."""
    weights = weights_of(spec)
    quantization = usual_quantization(config, weights)
    try:
        if (recorded := recorded_quantization(spec)).weights == weights:
            quantization = recorded
    except UnsupportedModel:
        if not spec.weights:
            raise
    if spec.speculation and not config.num_mtp_layers:
        raise BadInput(
            f"--speculation {spec.speculation}: {spec.model} ({config.architecture}) has no layer "
            "for multi-token prediction"
        )
    return GpuModel.of(config, quantization, kv_dtype_of(spec), bool(spec.speculation))


def kind_of(config: ModelConfig) -> ModelKind:
    return "dense" if config.is_dense else "experts"


class GpuMachine:
    block_size = 32
    most_batch_size = 4096
    most_num_tokens = 16384

    def __init__(self, spec: Spec, config: ModelConfig) -> None:
        self.config, self.correction, self._spec = config, Correction(), spec
        self._engine = ENGINES[spec.resolved_backend]
        self.gpu, self.kernels = GPUS[spec.device], self._engine.kernels
        self.model = model_of(spec, config)
        if not self.gpu.can_run(weights_of(spec)):
            raise BadInput(
                f"{spec.device} cannot compute with {weights_of(spec)} weights: "
                f"use --weights {' or '.join(self.gpu.tflops)}"
            )
        if spec.link and self.gpu.link_gb_per_s(spec.link) is None:
            raise BadInput(f"{spec.device} has no NVLink: use --link pcie or network")
        fast, slow = fitted().edges[kind_of(config)][self.kernels]
        self.edges = (Correction.of(fast), Correction.of(slow))
        self.error = _TOO_CLOSE[kind_of(config)]
        self.constants = fitted().fit.constants(self.kernels)

    def worker_shapes(self) -> list[WorkerShape]:
        """Slices meet twice a layer, so they cross the network only if the weights force it."""
        device, domain = self._spec.device, self.gpu.domain
        one_domain = WorkerShape(device, min(domain, _MOST_SLICES))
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

    def costs(self, layout: Layout, pool: Pool, shape: Shape) -> StepCosts:
        spec, worker = self._spec, pool.shape(self._spec.device)
        if fault := self._fault(worker):
            allowed = ", ".join(each.suffix or "tp1" for each in self.worker_shapes())
            raise BadInput(f"layout {layout}: {worker.suffix or 'tp1'} {fault}; use {allowed}")
        rate = self.gpu.link_gb_per_s(spec.link or self.gpu.usual_link(layout.num_devices))
        assert rate is not None
        # A hand-off uses as many links as the smaller of its two workers has slices.
        rate *= min(each.tp for each in layout.pools) / worker.tp
        place = Placement(worker, self.kernels, spec.num_drafts)
        costs = gpu_costs(self.model, place, shape, self.constants, rate)
        return self.correction.for_layout(layout).apply(costs)

    def kv_tokens(
        self,
        worker: WorkerShape,
        max_num_tokens: int,
        max_batch_size: int,
        shape: Shape,
        max_seq_len: int,
    ) -> float | None:
        entries = max_batch_size / worker.attention_dp * max_seq_len
        free_bytes = self.model.free_bytes(worker, max_num_tokens, max_batch_size)
        free_bytes = max(free_bytes - entries * self._engine.table_bytes, 0)
        return worker.attention_dp * free_bytes / self._token_bytes(worker, shape)

    def request_tokens(
        self, worker: WorkerShape, max_num_tokens: int, shape: Shape, length: int
    ) -> float:
        token_bytes = whole = self.model.kv_bytes_per_token(worker, 1)
        if self._engine.pools_windows:
            # Two steps may be in flight, and their tokens leave a window only afterwards.
            in_flight = 2 * max_num_tokens / worker.attention_dp
            windowed = self.model.kv_bytes_per_token(worker, length) + whole * in_flight / length
            token_bytes = min(whole, windowed)
        return length * (token_bytes / self._token_bytes(worker, shape))

    def memory_shares(
        self, worker: WorkerShape, num_kv_tokens: int, shape: Shape
    ) -> tuple[float, float] | None:
        kv_bytes = num_kv_tokens * self._token_bytes(worker, shape)
        memory = self.gpu.memory_gb * 1e9
        return self.model.weight_bytes(worker) / memory, kv_bytes / worker.attention_dp / memory

    def stream_interval(self, shape: Shape) -> int:
        return self._spec.stream_interval or 1

    def limit_qps(self, shape: Shape) -> float:
        """A kept draft saves a read of the KV, though none of the arithmetic."""
        gain = tokens_a_step(self._spec.num_drafts, acceptance_of(self._spec))
        return self.model.limit_qps(self.gpu, shape, gain)

    def notes(self) -> list[str]:
        spec, notes = self._spec, []
        if self._engine.is_embedded:
            notes.append(
                "On a GPU the embedded engine is planned with TensorRT-LLM's kernel times."
            )
        if (spec.device, self.kernels) not in fitted().checked:
            notes.append(
                f"No published result of {self.kernels} on {spec.device} was fitted: it has its "
                "own kernel tables, and the constants that all GPUs share."
            )
        return notes + self._precision_notes()

    def _token_bytes(self, worker: WorkerShape, shape: Shape) -> float:
        """The embedded engine keeps the KV that has left a sliding window."""
        return self.model.kv_bytes_per_token(worker, 1 if self._engine.is_embedded else shape.held)

    def _precision_notes(self) -> list[str]:
        spec, held = self._spec, "others"
        with contextlib.suppress(UnsupportedModel):
            held = recorded_quantization(spec).weights
        if spec.model in PRESETS or held == weights_of(spec):
            return []
        return [
            f"This is planned for {weights_of(spec)} weights, but the checkpoint holds {held}: "
            "to deploy it, name one of that precision with --checkpoint."
        ]

    def _fault(self, worker: WorkerShape) -> str | None:
        if worker.ep > 1 and self.config.is_dense:
            return f"spreads experts, and {self._spec.model} has none"
        if worker.num_devices > MOST_GPUS_A_WORKER:
            return f"is more than the limit of {MOST_GPUS_A_WORKER} GPUs a worker"
        if worker.num_devices > self.gpu.domain and worker.num_devices % self.gpu.domain:
            return f"does not fill whole machines of {self.gpu.domain} x {worker.device}"
        return self.model.fault(worker)
