"""The embedding and the output head, which nearly all checkpoints keep in 16 bits."""

from dataclasses import dataclass

from harness.plan.costs.gpus import Gpu
from harness.plan.costs.layers.layer import Layer, LayerTime, Matrix, Placement
from harness.plan.costs.steady import MeanRequest
from splitserve.config.quantization import BF16, Precision
from splitserve.config.worker_shape import WorkerShape

_HEAD_EFFICIENCY = 0.7  # of the 16-bit peak, as large GEMMs reach in the tables


@dataclass(frozen=True)
class Vocabulary(Layer):
    width: int
    size: int
    is_tied: bool  # embedding and head are one matrix
    precision: Precision = BF16  # the head's

    def time(self, place: Placement, request: MeanRequest) -> LayerTime:
        head = self.size * self.width / place.worker.tp
        multiply_ms = 2 * head / (place.gpu.tflops["bf16"] * 1e9 * _HEAD_EFFICIENCY)
        logits_ms = 8 * self.size / place.bytes_per_ms  # in 32 bits, written and read
        read_ms = head * self.precision.bytes_each / place.bytes_per_ms
        return LayerTime(num_kernels=4, step_ms=read_ms, sample_ms=multiply_ms + logits_ms)

    def matrices(self, tp: int) -> list[Matrix]:
        embedding = Matrix(-(-self.size // tp), self.width)
        return [embedding._replace(precision=self.precision)] + [embedding] * (not self.is_tied)

    def pricing(self, place: Placement) -> tuple[str, bool]:
        return "output head", False

    def activation_bytes(self, worker: WorkerShape) -> float:
        return 0

    def least_ms(self, gpu: Gpu, request: MeanRequest) -> float:
        return 0
