"""A gated feed-forward block."""

from dataclasses import dataclass

from harness.plan.costs.gpus import WEIGHT_BYTES
from harness.plan.costs.layers.layer import (
    LayerTime,
    Matrices,
    all_reduce_ms,
    bytes_per_ms,
    norm_ms,
    num_values,
    products_ms,
)
from harness.plan.costs.steady import Shape
from splitserve.config.spec import Weights
from splitserve.config.worker_shape import WorkerShape


@dataclass(frozen=True)
class Mlp:
    width: int
    inner_width: int
    weights: Weights

    def time(self, worker: WorkerShape) -> LayerTime:
        gate_bytes = 2 * (3 if self.weights == "bf16" else 1) * self.inner_width / worker.tp
        return LayerTime(
            products_ms=products_ms(worker, self.weights, self._matrices(worker)),
            exchange_ms=all_reduce_ms(worker, self.width),
            between_ms=norm_ms(worker, self.weights, self.width)
            + gate_bytes / bytes_per_ms(worker),
        )

    def weight_bytes(self, worker: WorkerShape) -> float:
        return num_values(self._matrices(worker)) * WEIGHT_BYTES[self.weights]

    def kv_bytes_per_token(self, worker: WorkerShape) -> int:
        return 0

    def operations(self, worker: WorkerShape, shape: Shape) -> float:
        return 2 * num_values(self._matrices(worker)) * (shape.prompt + shape.decodes)

    def _matrices(self, worker: WorkerShape) -> Matrices:
        inner = -(-self.inner_width // worker.tp)
        return [(2 * inner, self.width), (self.width, inner)]
