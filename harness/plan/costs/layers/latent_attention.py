"""Multi-head latent attention (MLA), where all heads share one small cached vector a token."""

from dataclasses import dataclass

from harness.plan.costs.gpus import Gpu
from harness.plan.costs.layers.layer import (
    Layer,
    LayerTime,
    Matrix,
    Placement,
    gemms_time,
    heads_fault,
    residual_time,
)
from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.tables.attention import KV_BYTES, latent_decode, latent_prefill
from splitserve.config.quantization import Precision
from splitserve.config.spec import KvDtype
from splitserve.config.worker_shape import WorkerShape


@dataclass(frozen=True)
class LatentAttention(Layer):
    width: int
    num_heads: int
    query_rank: int  # 0 if queries are not compressed
    kv_rank: int
    key_size: int  # without its rotary part
    rope_size: int
    value_size: int
    has_gate: bool  # on its output
    precision: Precision
    output_precision: Precision
    kv_dtype: KvDtype

    def time(self, place: Placement, request: MeanRequest) -> LayerTime:
        tp, source = place.worker.tp, place.source
        num_heads = self.num_heads // tp
        prefill = latent_prefill(source, num_heads, self._head_values, self.kv_dtype)
        # A request's drafts read its KV together, as more heads would.
        num_queries = num_heads * (1 + place.num_drafts)
        decode = latent_decode(source, num_queries, self.kv_rank + self.rope_size, self.kv_dtype)
        read_ms = self.kv_bytes(place.worker, 1) / (place.gpu.memory_gb_per_s * 1e6)
        own = LayerTime(
            num_kernels=8,  # five GEMMs as decode runs them, two norms and the rotation
            num_prefill_kernels=6,  # the copies and casts that assemble whole keys and values
            step_ms=decode.launch_ms,
            prefill_step_ms=prefill.launch_ms,
            prefill_token_ms=prefill.token_ms,
            pair_ms=prefill.pair_ms,
            decode_ms=decode.token_ms,
            context_token_ms=max(decode.pair_ms, read_ms),
        )
        gemms = gemms_time(place, self.matrices(tp))
        return own + gemms + residual_time(place, self.width, self.precision)

    def pricing(self, place: Placement) -> tuple[str, bool]:
        return "latent attention", True

    def kv_bytes(self, worker: WorkerShape, num_tokens: float) -> float:
        """tp does not divide it: every slice of the heads needs the whole vector."""
        return (self.kv_rank + self.rope_size) * KV_BYTES[self.kv_dtype] * num_tokens

    def least_ms(self, gpu: Gpu, request: MeanRequest) -> float:
        pairs_ms = 2 * self.num_heads * self._head_values * request.pairs / 1e9
        return (
            super().least_ms(gpu, request)
            + pairs_ms / gpu.peak_tflops(self.output_precision.weights)
            + self.kv_bytes(WorkerShape("cpu"), request.context) / (gpu.memory_gb_per_s * 1e6)
        )

    def fault(self, worker: WorkerShape) -> str | None:
        return heads_fault(self.num_heads, 1, worker.tp)

    @property
    def _head_values(self) -> int:
        return self.key_size + self.rope_size + self.value_size

    def matrices(self, tp: int) -> list[Matrix]:
        heads, precision = self.num_heads // tp, self.precision
        queries = heads * (self.key_size + self.rope_size)
        return [
            Matrix(self.query_rank + self.kv_rank + self.rope_size, self.width, precision),
            Matrix(queries, self.query_rank or self.width, precision),
            Matrix(heads * (self.key_size + self.value_size), self.kv_rank, precision),
            Matrix(self.width, heads * self.value_size, self.output_precision),
        ] + [Matrix(heads * self.value_size, self.width, precision)] * self.has_gate
