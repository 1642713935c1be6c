"""A mixture of experts: those that a router chooses for each token, and any that all share."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from harness.plan.costs.gpus import Gpu
from harness.plan.costs.layers.layer import (
    COUNTS,
    Layer,
    LayerTime,
    Matrix,
    Placement,
    block_fault,
    gemms_time,
    least_gemms_ms,
    residual_time,
)
from harness.plan.costs.layers.mlp import Mlp
from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.tables.exchange import all_reduce_ms, all_to_all_ms
from harness.plan.costs.tables.gemm import ExpertShape, experts_ms, has_experts
from splitserve.config.deployment import ExpertKernels
from splitserve.config.quantization import WEIGHT_BYTES, Precision
from splitserve.config.spec import Weights
from splitserve.config.worker_shape import WorkerShape

_MOST_RING = 8  # no result gathers among more ranks, and NCCL then has trees as well as rings


@dataclass(frozen=True)
class Experts(Layer):
    model_width: int
    width: int  # a latent one, if it is less than the model's
    inner_width: int
    num_experts: int
    num_chosen: int
    precision: Precision
    is_gated: bool
    shared: Mlp | None

    def time(self, place: Placement, request: MeanRequest) -> LayerTime:
        return _time(self, place)

    def matrices(self, tp: int) -> list[Matrix]:
        """The router and the way to a latent width and back, of which each GPU has all."""
        latent = [Matrix(self.width, self.model_width), Matrix(self.model_width, self.width)]
        router = Matrix(self.num_experts, self.model_width)
        return [router] + latent * (self.width != self.model_width)

    def pricing(self, place: Placement) -> tuple[str, bool]:
        return "experts", has_experts(place.source, self.precision)

    def weight_bytes(self, worker: WorkerShape) -> float:
        spread = self.spread(worker)
        routed = spread.num_local * self._values_each / spread.tp * self.precision.bytes_each
        shared = self.shared.weight_bytes(worker) if self.shared else 0
        return routed + shared + super().weight_bytes(worker)

    def activation_bytes(self, worker: WorkerShape) -> float:
        spread = self.spread(worker)
        num_routed = worker.attention_dp * self.num_chosen / spread.ep
        return 2 * num_routed * (self.width + 3 * self.inner_width / spread.tp)

    def least_ms(self, gpu: Gpu, request: MeanRequest) -> float:
        chosen = Matrix(self.num_chosen, self._values_each, self.precision)
        shared_ms = self.shared.least_ms(gpu, request) if self.shared else 0
        return least_gemms_ms(gpu, [chosen], request) + shared_ms

    def fault(self, worker: WorkerShape) -> str | None:
        if worker.ep > self.num_experts:
            return f"has more GPUs than the model's {self.num_experts} experts"
        num_slices = self.spread(worker).tp if self.is_block_fp8 else 1
        routed = block_fault("the experts'", self.inner_width, num_slices)
        return routed or (self.shared.fault(worker) if self.shared else None)

    def exchange_bytes(self, kernels: ExpertKernels, num_tokens: float) -> float:
        """On each GPU, for a step with this many tokens on all ranks together."""
        if kernels.exchange == "gather":  # the GEMMs' buffers have room for every token's choices
            return num_tokens * 2 * self.num_chosen * (self.width + self.inner_width)
        return num_tokens * 4 * self.width if kernels.exchange else 0  # there and back

    def low_latency_bytes(self, num_rank_tokens: float) -> float:
        """DeepEP keeps a place for each expert and token in two send and two receive buffers.

        The GEMMs' input, inner values and output have the same shape.
        """
        return num_rank_tokens * self.num_experts * (11 * self.width + 4 * self.inner_width)

    @property
    def is_block_fp8(self) -> bool:
        return self.precision.is_block_fp8

    @property
    def weights(self) -> Weights:
        return self.precision.weights

    @property
    def _values_each(self) -> int:
        return (2 + self.is_gated) * self.width * self.inner_width

    def spread(self, worker: WorkerShape) -> ExpertShape:
        """The tables have the shapes of ungated experts too, timed as they are."""
        sizes = (self.width, self.inner_width, self.num_chosen, self.num_experts)
        return ExpertShape(*sizes, worker.num_devices // worker.ep, worker.ep)


@cache
def _time(layer: Experts, place: Placement) -> LayerTime:
    gpu, worker = place.gpu, place.worker
    tokens, spread = COUNTS * worker.attention_dp, layer.spread(worker)
    # The engines share these kernels and choose among them, while each table has only one or two.
    # So the fastest is taken, but for CUTLASS, which only TensorRT-LLM's tables time throughout.
    sources = place.source.and_others()
    if place.experts.gemm == "cutlass":
        sources = [place.source._replace(kernels="trtllm")]
    each_ms = [experts_ms(each, gpu, layer.precision, spread, tokens) for each in sources]
    # The router, its choice, two GEMMs, and the sum of their results.
    time = LayerTime(num_kernels=5, experts_ms=np.min(each_ms, axis=0))
    time += gemms_time(place, layer.matrices(1))
    time += residual_time(place, layer.model_width, layer.precision)
    if layer.shared:
        time += layer.shared.time_without_residual(place)
    if worker.attention_dp > 1:
        time += LayerTime(num_kernels=2, num_network_trips=2 * (worker.attention_dp > gpu.domain))
    if place.experts.exchange == "gather":  # an all-gather and a reduce-scatter make an all-reduce
        ranks = worker.attention_dp
        time += LayerTime(
            all_reduce_ms=all_reduce_ms(gpu, place.kernels, ranks, tokens * layer.width),
            num_gather_hops=2 * (min(ranks, _MOST_RING) - 1),
        )
    if place.experts.exchange in ("all_to_all", "deepep"):
        # A token leaves as the experts' input, and comes back in 16 bits.
        sent = WEIGHT_BYTES["fp8" if layer.weights == "mxfp4" else gpu.computes_in(layer.weights)]
        token_bytes = COUNTS * layer.width * (sent + 2)
        time += LayerTime(
            all_to_all_ms=all_to_all_ms(gpu, worker.attention_dp, layer.num_chosen, token_bytes)
        )
    return time
