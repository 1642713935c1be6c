"""A dense feed-forward block. Under attention-dp, every rank holds all of it."""

from dataclasses import dataclass

from harness.plan.costs.layers.layer import (
    Layer,
    LayerTime,
    Matrix,
    Placement,
    block_fault,
    gemms_time,
    residual_time,
)
from harness.plan.costs.steady import MeanRequest
from splitserve.config.quantization import Precision
from splitserve.config.worker_shape import WorkerShape


@dataclass(frozen=True)
class Mlp(Layer):
    width: int
    inner_width: int
    precision: Precision
    is_gated: bool = True

    def time(self, place: Placement, request: MeanRequest) -> LayerTime:
        return self.time_without_residual(place) + residual_time(place, self.width, self.precision)

    def time_without_residual(self, place: Placement) -> LayerTime:
        tp = place.worker.tp
        activation_bytes = 2 * (1 if place.narrows(self.precision) else 3) * self.inner_width / tp
        own = LayerTime(num_kernels=3, token_ms=activation_bytes / place.bytes_per_ms)
        return own + gemms_time(place, self.matrices(tp))

    def matrices(self, tp: int) -> list[Matrix]:
        inner = -(-self.inner_width // tp)
        return [
            Matrix((1 + self.is_gated) * inner, self.width, self.precision),
            Matrix(self.width, inner, self.precision),
        ]

    def pricing(self, place: Placement) -> tuple[str, bool]:
        return "feed-forward", place.has_gemms(self.precision)

    def fault(self, worker: WorkerShape) -> str | None:
        if self.precision.is_block_fp8:
            return block_fault("a feed-forward block's", self.inner_width, worker.tp)
        return None
