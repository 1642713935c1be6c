"""Attention with grouped queries."""

from dataclasses import dataclass

from harness.plan.costs import kernel_tables
from harness.plan.costs.gpus import GPUS, WEIGHT_BYTES
from harness.plan.costs.kernel_tables import Heads
from harness.plan.costs.layers.layer import (
    LayerTime,
    Matrices,
    all_reduce_ms,
    norm_ms,
    num_values,
    products_ms,
)
from harness.plan.costs.steady import Shape
from splitserve.config.spec import Weights
from splitserve.config.worker_shape import WorkerShape


@dataclass(frozen=True)
class Attention:
    width: int
    heads: Heads
    weights: Weights
    kv_dtype: str

    def time(self, worker: WorkerShape) -> LayerTime:
        table, heads = GPUS[worker.device].table, self._heads(worker)
        prefill = kernel_tables.prefill_attention(table, heads, self.kv_dtype)
        decode = kernel_tables.decode_attention(table, heads, self.kv_dtype)
        return LayerTime(
            products_ms=products_ms(worker, self.weights, self._matrices(worker)),
            exchange_ms=all_reduce_ms(worker, self.width),
            between_ms=norm_ms(worker, self.weights, self.width),
            launch_ms=decode.launch_ms,
            prefill_step_ms=prefill.launch_ms,
            prefill_token_ms=prefill.token_ms,
            pair_ms=prefill.pair_ms,
            decode_ms=decode.token_ms,
            context_token_ms=decode.pair_ms,
        )

    def weight_bytes(self, worker: WorkerShape) -> float:
        return num_values(self._matrices(worker)) * WEIGHT_BYTES[self.weights]

    def kv_bytes_per_token(self, worker: WorkerShape) -> int:
        heads = self._heads(worker)
        return 2 * heads.num_kv * heads.size * (1 + (self.kv_dtype != "fp8"))

    def operations(self, worker: WorkerShape, shape: Shape) -> float:
        products = 2 * num_values(self._matrices(worker)) * (shape.prompt + shape.decodes)
        return products + 4 * self.heads.num_query * self.heads.size * shape.pairs

    def _heads(self, worker: WorkerShape) -> Heads:
        """With fewer KV heads than GPUs, each GPU keeps a copy of one."""
        num_query, num_kv, size = self.heads
        return Heads(num_query // worker.tp, -(-num_kv // worker.tp), size)

    def _matrices(self, worker: WorkerShape) -> Matrices:
        heads = self._heads(worker)
        return [
            ((heads.num_query + 2 * heads.num_kv) * heads.size, self.width),
            (self.width, heads.num_query * heads.size),
        ]
