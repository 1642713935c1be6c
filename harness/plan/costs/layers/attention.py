"""Attention with grouped queries, over all earlier tokens or a sliding window of them."""

from dataclasses import dataclass

from harness.plan.costs.gpus import Gpu
from harness.plan.costs.layers.layer import (
    LayerTime,
    Matrix,
    Placement,
    gemms_time,
    least_gemms_ms,
    residual_time,
    weight_bytes,
)
from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.tables.attention import KV_BYTES, Heads, decode_attention, prefill_attention
from splitserve.config.spec import KvDtype, Weights
from splitserve.config.worker_shape import WorkerShape


@dataclass(frozen=True)
class Attention:
    width: int
    heads: Heads
    window: int | None
    weights: Weights
    output_weights: Weights
    has_block_scales: bool
    kv_dtype: KvDtype

    def time(self, place: Placement, request: MeanRequest) -> LayerTime:
        heads = self._heads(place.worker.tp)
        prefill = prefill_attention(place.source, heads, self.kv_dtype)
        # A request's drafts read its KV together, as more query heads would.
        queries = heads._replace(num_query=heads.num_query * (1 + place.num_drafts))
        decode = decode_attention(place.source, queries, self.kv_dtype)
        read_ms = self.kv_bytes(place.worker, 1) / (place.gpu.memory_gb_per_s * 1e6)
        own = LayerTime(
            num_kernels=3,  # two GEMMs, and the rotation that also writes the cache
            step_ms=decode.launch_ms,
            prefill_step_ms=prefill.launch_ms,
            prefill_token_ms=prefill.token_ms,
            pair_ms=prefill.pair_ms * self._pair_share(request),
            decode_ms=decode.token_ms,
            context_token_ms=max(decode.pair_ms, read_ms) * self._seen(request.held) / request.held,
        )
        gemms = gemms_time(place, self._matrices(place.worker.tp))
        return own + gemms + residual_time(place, self.width, self.weights)

    def weight_bytes(self, worker: WorkerShape) -> float:
        return weight_bytes(self._matrices(worker.tp))

    def kv_bytes(self, worker: WorkerShape, num_tokens: float) -> float:
        heads = self._heads(worker.tp)
        return 2 * heads.num_kv * heads.size * KV_BYTES[self.kv_dtype] * self._seen(num_tokens)

    def activation_bytes(self, worker: WorkerShape) -> float:
        return 2 * sum(matrix.num_outputs for matrix in self._matrices(worker.tp))

    def least_ms(self, gpu: Gpu, request: MeanRequest) -> float:
        pairs = request.pairs * self._pair_share(request)
        pairs_ms = 4 * self.heads.num_query * self.heads.size * pairs / 1e9
        read = request.decodes * self.kv_bytes(WorkerShape("cpu"), request.held)
        return (
            least_gemms_ms(gpu, self._matrices(1), request)
            + pairs_ms / gpu.peak_tflops(self.weights)
            + read / (gpu.memory_gb_per_s * 1e6)
        )

    def fault(self, worker: WorkerShape) -> str | None:
        (num_query, num_kv, _), tp = self.heads, worker.tp
        if num_query % tp == 0 and (num_kv % tp == 0 or tp % num_kv == 0):
            return None
        return f"does not divide the model's {num_query} attention heads and {num_kv} KV heads"

    def _seen(self, num_tokens: float) -> float:
        return min(num_tokens, self.window or num_tokens)

    def _pair_share(self, request: MeanRequest) -> float:
        """Of a prompt's triangle of query-key pairs, the band that the window leaves."""
        prompt = 2 * request.pairs / request.prompt
        return 1 - (1 - self._seen(prompt) / prompt) ** 2

    def _heads(self, tp: int) -> Heads:
        """With fewer KV heads than GPUs, each GPU keeps a copy of one."""
        num_query, num_kv, size = self.heads
        return Heads(num_query // tp, -(-num_kv // tp), size)

    def _matrices(self, tp: int) -> list[Matrix]:
        (num_query, num_kv, size), blocks = self._heads(tp), self.has_block_scales
        return [
            Matrix((num_query + 2 * num_kv) * size, self.width, self.weights, blocks),
            Matrix(self.width, num_query * size, self.output_weights, blocks),
        ]
