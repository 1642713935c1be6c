"""A dense feed-forward block. Under attention-dp, every rank holds all of it."""

from dataclasses import dataclass

from harness.plan.costs.gpus import Gpu
from harness.plan.costs.layers.layer import (
    LayerTime,
    Matrix,
    Placement,
    block_fault,
    gemms_time,
    least_gemms_ms,
    residual_time,
    weight_bytes,
)
from harness.plan.costs.steady import MeanRequest
from splitserve.config.spec import Weights
from splitserve.config.worker_shape import WorkerShape


@dataclass(frozen=True)
class Mlp:
    width: int
    inner_width: int
    weights: Weights
    has_block_scales: bool
    is_gated: bool = True

    def time(self, place: Placement, request: MeanRequest) -> LayerTime:
        return self.time_without_residual(place) + residual_time(place, self.width, self.weights)

    def time_without_residual(self, place: Placement) -> LayerTime:
        tp = place.worker.tp
        activation_bytes = 2 * (3 if self.weights == "bf16" else 1) * self.inner_width / tp
        own = LayerTime(num_kernels=3, token_ms=activation_bytes / place.bytes_per_ms)
        return own + gemms_time(place, self._matrices(tp))

    def weight_bytes(self, worker: WorkerShape) -> float:
        return weight_bytes(self._matrices(worker.tp))

    def kv_bytes(self, worker: WorkerShape, num_tokens: float) -> float:
        return 0

    def activation_bytes(self, worker: WorkerShape) -> float:
        return 2 * 3 * self.inner_width / worker.tp

    def least_ms(self, gpu: Gpu, request: MeanRequest) -> float:
        return least_gemms_ms(gpu, self._matrices(1), request)

    def fault(self, worker: WorkerShape) -> str | None:
        if self.weights == "fp8" and self.has_block_scales:
            return block_fault("a feed-forward block's", self.inner_width, worker.tp)
        return None

    def _matrices(self, tp: int) -> list[Matrix]:
        inner, blocks = -(-self.inner_width // tp), self.has_block_scales
        return [
            Matrix((1 + self.is_gated) * inner, self.width, self.weights, blocks),
            Matrix(self.width, inner, self.weights, blocks),
        ]
