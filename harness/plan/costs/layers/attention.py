"""Attention with grouped queries: over all earlier tokens, a sliding window, or a chunk of them."""

import math
from dataclasses import dataclass

from harness.plan.costs.gpus import Gpu
from harness.plan.costs.layers.layer import (
    Layer,
    LayerTime,
    Matrix,
    Placement,
    Reach,
    all_reduce_time,
    gemms_time,
    heads_fault,
    residual_time,
)
from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.tables.attention import KV_BYTES, Heads, decode_attention, prefill_attention
from splitserve.config.quantization import Precision
from splitserve.config.spec import KvDtype
from splitserve.config.worker_shape import WorkerShape


@dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    width: int
    heads: Heads
    value_size: int
    window: int | None
    is_chunked: bool = False  # the window does not slide, but starts again when it is full
    has_gate: bool = False  # on its output
    shares_keys: bool = False  # one matrix gives both keys and values, though both are cached
    norms_across_heads: bool = False  # queries and keys, so tp ranks must add up their variances
    precision: Precision
    output_precision: Precision
    kv_dtype: KvDtype

    def time(self, place: Placement, request: MeanRequest) -> LayerTime:
        heads = self._heads(place.worker.tp)._replace(size=self._head_values // 2)
        prefill = prefill_attention(place.source, heads, self.kv_dtype)
        # A request's drafts read its KV together, as more query heads would. Where the table has
        # only a fallback kernel for so many, they read it one by one.
        num_fed = 1 + place.num_drafts
        queries = heads._replace(num_query=heads.num_query * num_fed)
        decode = min(
            decode_attention(place.source, queries, self.kv_dtype),
            decode_attention(place.source, heads, self.kv_dtype).scaled(num_fed),
            key=lambda line: line.pair_ms,
        )
        read_ms = self.kv_bytes(place.worker, 1) / (place.gpu.memory_gb_per_s * 1e6)
        key_ms, (prompt, context) = max(decode.pair_ms, read_ms), self._reach(request)
        own = LayerTime(
            num_kernels=3,  # two GEMMs, and the rotation that also writes the cache
            step_ms=decode.launch_ms,
            prefill_step_ms=prefill.launch_ms,
            prefill_token_ms=prefill.token_ms + prefill.pair_ms * prompt.fixed,
            pair_ms=prefill.pair_ms * prompt.share,
            decode_ms=decode.token_ms + key_ms * context.fixed,
            context_token_ms=key_ms * context.share,
        )
        if self.norms_across_heads and place.worker.tp > 1:
            own += LayerTime(num_kernels=2) + all_reduce_time(place, 2)
        gemms = gemms_time(place, self.matrices(place.worker.tp))
        return own + gemms + residual_time(place, self.width, self.precision)

    def matrices(self, tp: int) -> list[Matrix]:
        num_query, num_kv, size = self._heads(tp)
        attended = num_query * self.value_size
        keys_and_values = num_kv * (size if self.shares_keys else self._head_values)
        inputs = num_query * size + keys_and_values + attended * self.has_gate
        return [
            Matrix(inputs, self.width, self.precision),
            Matrix(self.width, attended, self.output_precision),
        ]

    def pricing(self, place: Placement) -> tuple[str, bool]:
        return "attention", True

    def kv_bytes(self, worker: WorkerShape, num_tokens: float) -> float:
        values = self._heads(worker.tp).num_kv * self._head_values
        return values * KV_BYTES[self.kv_dtype] * min(num_tokens, self.window or num_tokens)

    def least_ms(self, gpu: Gpu, request: MeanRequest) -> float:
        prompt, context = self._reach(request)
        pairs = request.pairs * prompt.share + request.prompt * prompt.fixed
        pairs_ms = 2 * self.heads.num_query * self._head_values * pairs / 1e9
        read = request.decodes * context.fixed + request.context * context.share
        return (
            super().least_ms(gpu, request)
            + pairs_ms / gpu.peak_tflops(self.precision.weights)
            + read * self.kv_bytes(WorkerShape("cpu"), 1) / (gpu.memory_gb_per_s * 1e6)
        )

    def fault(self, worker: WorkerShape) -> str | None:
        return heads_fault(self.heads.num_query, self.heads.num_kv, worker.tp)

    @property
    def _head_values(self) -> int:
        return self.heads.size + self.value_size

    def _reach(self, request: MeanRequest) -> tuple[Reach, Reach]:
        """In prefill and in decode. Past its first chunk, a token sees half of one on average."""
        most = self.window or math.inf
        prompt, context = Reach.of_prefill(most, request), Reach.of_decode(most, request)
        if not self.is_chunked:
            return prompt, context
        half = Reach(most / 2, 0.0)
        return half if prompt.fixed else prompt, half if context.fixed else context

    def _heads(self, tp: int) -> Heads:
        num_query, num_kv, size = self.heads
        return Heads(num_query // tp, -(-num_kv // tp), size)
