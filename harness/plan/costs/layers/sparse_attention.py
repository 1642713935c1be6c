"""Attention that reads only a part of its context, which an indexer may choose by scanning it."""

from dataclasses import dataclass
from functools import cache

from harness.plan.costs.gpus import Gpu
from harness.plan.costs.layers.layer import (
    Layer,
    LayerTime,
    Matrix,
    Placement,
    Reach,
    gemms_time,
    heads_fault,
    residual_time,
)
from harness.plan.costs.layers.sparse_shapes import SparseShape
from harness.plan.costs.layers.sparse_times import SparseLine, measured_line
from harness.plan.costs.steady import MeanRequest
from splitserve.config.worker_shape import WorkerShape

_NUM_KERNELS = 14  # the projections with their norms and rotations, the indexer's, and attention
_EFFICIENCY = 0.5  # of the arithmetic's peak, about what dense attention reaches in the tables


@dataclass(frozen=True)
class SparseAttention(Layer):
    shape: SparseShape

    def time(self, place: Placement, request: MeanRequest) -> LayerTime:
        shape, num_fed = self.shape, 1 + place.num_drafts
        prefill, decode = _lines(shape, place._replace(num_drafts=0))
        prompt = shape.reach(lambda most: Reach.of_prefill(most, request))
        context = shape.reach(lambda most: Reach.of_decode(most, request))
        # Each draft chooses its own entries, though one scan of the index serves them all.
        own = LayerTime(
            # A measured launch has the gaps between its kernels in it.
            num_kernels=0 if decode.launch_ms else _NUM_KERNELS,
            num_prefill_kernels=_NUM_KERNELS if decode.launch_ms else 0,
            step_ms=decode.launch_ms,
            sparse_prefill_token_ms=prefill.token_ms + prefill.read_ms * prompt.fixed,
            pair_ms=prefill.read_ms * prompt.share + prefill.scan_ms,
            sparse_decode_ms=num_fed * (decode.token_ms + decode.read_ms * context.fixed),
            context_token_ms=num_fed * decode.read_ms * context.share + decode.scan_ms,
        )
        matrices = self.matrices(place.worker.tp)
        residual = residual_time(place, shape.width, matrices[0].precision)
        return own + gemms_time(place, matrices) + residual

    def matrices(self, tp: int) -> list[Matrix]:
        return self.shape.matrices(tp)

    def pricing(self, place: Placement) -> tuple[str, bool]:
        return self.shape.name, measured_line(self.shape, place, "generation") is not None

    def kv_bytes(self, worker: WorkerShape, num_tokens: float) -> float:
        shape = self.shape
        entries = shape.entry_bytes(worker.tp) / shape.ratio if shape.ratio else 0
        return (entries + shape.index_bytes) * num_tokens

    def page_bytes(self, worker: WorkerShape) -> float:
        return self.shape.entry_bytes(worker.tp)

    def state_bytes(self, worker: WorkerShape) -> float:
        shape = self.shape
        return shape.window * shape.entry_bytes(worker.tp) + shape.num_waiting * shape.waiting_bytes

    def in_flight_bytes(self, worker: WorkerShape) -> float:
        shape = self.shape
        return bool(shape.window) * shape.entry_bytes(worker.tp) + shape.waiting_bytes

    def least_ms(self, gpu: Gpu, request: MeanRequest) -> float:
        shape = self.shape
        context = shape.reach(lambda most: Reach.of_decode(most, request))
        entries = (context.fixed / request.held + context.share) * shape.entry_bytes(1)
        read = request.context * (entries + shape.index_bytes)
        return super().least_ms(gpu, request) + read / (gpu.memory_gb_per_s * 1e6)

    def fault(self, worker: WorkerShape) -> str | None:
        shape = self.shape
        if shape.num_output_groups and shape.num_output_groups % worker.tp:
            return f"does not divide the model's {shape.num_output_groups} groups of heads"
        return heads_fault(shape.num_heads, shape.num_kv_heads, worker.tp)


@cache
def _lines(shape: SparseShape, place: Placement) -> tuple[SparseLine, SparseLine]:
    """Of prefill and decode. A table's small KV comes from the L2 cache, and a real one cannot."""
    tp, gpu = place.worker.tp, place.gpu
    flops_per_ms = gpu.tflops["bf16"] * 1e9 * _EFFICIENCY
    outputs = sum(matrix.num_outputs for matrix in shape.matrices(tp))
    by_arithmetic = SparseLine(
        launch_ms=0.0,
        token_ms=2 * 2 * outputs / place.bytes_per_ms,  # each is normed or rotated once
        read_ms=2 * shape.pair_values(tp) / flops_per_ms,
        # An index is multiplied in fp8, or in heads that are sliced with the KV's.
        scan_ms=shape.index_values / min(tp, shape.num_kv_heads) / flops_per_ms,
    )
    prefill = measured_line(shape, place, "context") or by_arithmetic
    decode = measured_line(shape, place, "generation") or by_arithmetic
    # Most tables' prompts are too short to show the scan.
    prefill = prefill._replace(scan_ms=max(prefill.scan_ms, by_arithmetic.scan_ms))
    return prefill, decode._replace(
        read_ms=max(decode.read_ms, shape.entry_bytes(tp) / place.bytes_per_ms),
        scan_ms=max(decode.scan_ms, shape.index_bytes / place.bytes_per_ms),
    )
