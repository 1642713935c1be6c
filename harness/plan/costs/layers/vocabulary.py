"""The embedding and the output head, which checkpoints keep in 16 bits."""

from dataclasses import dataclass

from harness.plan.costs.gpus import Gpu
from harness.plan.costs.layers.layer import LayerTime, Placement
from harness.plan.costs.steady import MeanRequest
from splitserve.config.worker_shape import WorkerShape

_HEAD_EFFICIENCY = 0.7  # of the 16-bit peak, as large GEMMs reach in the tables


@dataclass(frozen=True)
class Vocabulary:
    width: int
    size: int
    is_tied: bool  # embedding and head are one matrix

    def time(self, place: Placement, request: MeanRequest) -> LayerTime:
        head = self.size * self.width / place.worker.tp
        multiply_ms = 2 * head / (place.gpu.tflops["bf16"] * 1e9 * _HEAD_EFFICIENCY)
        logits_ms = 8 * self.size / place.bytes_per_ms  # in 32 bits, written and read
        return LayerTime(
            num_kernels=4, step_ms=2 * head / place.bytes_per_ms, sample_ms=multiply_ms + logits_ms
        )

    def weight_bytes(self, worker: WorkerShape) -> float:
        return (2 - self.is_tied) * 2 * self.size * self.width / worker.tp

    def kv_bytes(self, worker: WorkerShape, num_tokens: float) -> float:
        return 0

    def activation_bytes(self, worker: WorkerShape) -> float:
        return 0

    def least_ms(self, gpu: Gpu, request: MeanRequest) -> float:
        return 0

    def fault(self, worker: WorkerShape) -> str | None:
        return None
