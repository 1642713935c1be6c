"""Layers that keep a state of fixed size for each request: the delta rules, and Mamba2."""

from dataclasses import dataclass

from harness.plan.costs.gpus import Gpu
from harness.plan.costs.layers.layer import (
    Layer,
    LayerTime,
    Matrix,
    Placement,
    gemms_time,
    residual_time,
)
from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.tables.recurrence import RecurrenceLine, recurrence_line
from splitserve.config.layer_sizes import Recurrence
from splitserve.config.quantization import Precision
from splitserve.config.worker_shape import WorkerShape

# Mamba2's table has only the convolution. Its scan is chunked as a gated delta net's is.
_TABLES = {"gated delta net": "gdn", "Kimi delta attention": "kda", "Mamba2": "gdn"}
_CHUNK = 64  # tokens, after each of which prefill writes the state and reads it back


@dataclass(frozen=True)
class Recurrent(Layer):
    width: int
    sizes: Recurrence
    precision: Precision
    output_precision: Precision

    def time(self, place: Placement, request: MeanRequest) -> LayerTime:
        tp, num_fed = place.worker.tp, 1 + place.num_drafts
        line = self._measured(place, request.whole_prompt) or self._roofline(place)
        # A step reads the state once, and writes it after each token that may be the last one kept.
        decode_ms = line.decode_ms * self.sizes.value_bytes / 4 * (1 + num_fed) / 2
        # The convolution reads and writes its channels, and the gated norm three of the values'.
        moved_bytes = 2 * (2 * self._num_channels(tp) + 3 * self._value_width(tp))
        own = LayerTime(
            num_kernels=6,  # three GEMMs, the convolution, the gates and the norm
            num_prefill_kernels=6,  # the passes of the chunked scan
            step_ms=line.launch_ms,
            token_ms=moved_bytes / place.bytes_per_ms,
            prefill_token_ms=line.prefill_token_ms,
            decode_ms=decode_ms,
        )
        gemms = gemms_time(place, self.matrices(tp))
        return own + gemms + residual_time(place, self.width, self.precision)

    def matrices(self, tp: int) -> list[Matrix]:
        sizes, values = self.sizes, self._value_width(tp)
        inputs = self._num_channels(tp) + values * sizes.has_full_gate
        inputs += sizes.num_value_heads // tp * (2 if sizes.kind == "gated delta net" else 1)
        # Kimi's decay has a value for each channel, which passes through one head's width.
        num_low_rank = (sizes.kind == "Kimi delta attention") + (not sizes.has_full_gate)
        return [
            Matrix(inputs + num_low_rank * sizes.key_size, self.width, self.precision),
            *[Matrix(values, sizes.key_size)] * num_low_rank,
            Matrix(self.width, values, self.output_precision),
        ]

    def pricing(self, place: Placement) -> tuple[str, bool]:
        return self.sizes.kind, self.sizes.kind != "Mamba2" and bool(self._measured(place, 1))

    def state_bytes(self, worker: WorkerShape) -> float:
        matrix_bytes = self._num_values(worker.tp) * self.sizes.value_bytes
        return matrix_bytes + (self.sizes.conv_width - 1) * self.column_bytes(worker)

    def column_bytes(self, worker: WorkerShape) -> float:
        """What the convolution keeps of one token."""
        return 2 * self._num_channels(worker.tp)

    def least_ms(self, gpu: Gpu, request: MeanRequest) -> float:
        steps = request.context / request.held
        moved = 2 * self.state_bytes(WorkerShape("cpu")) * steps
        return super().least_ms(gpu, request) + moved / (gpu.memory_gb_per_s * 1e6)

    def fault(self, worker: WorkerShape) -> str | None:
        sizes = self.sizes
        for count in (sizes.num_key_heads, sizes.num_value_heads):
            if count % worker.tp:
                return f"does not divide the {count} heads of the model's {sizes.kind}"
        return None

    def _measured(self, place: Placement, prompt: float) -> RecurrenceLine | None:
        """The tables time one layer again and again, so a small batch's states stay in cache."""
        num_values, length = self._num_values(place.worker.tp), 2 ** int(prompt).bit_length()
        line = recurrence_line(place.source, _TABLES[self.sizes.kind], num_values, length * 3 // 4)
        least_ms = self._roofline(place).decode_ms
        return line and line._replace(decode_ms=max(line.decode_ms, least_ms))

    def _roofline(self, place: Placement) -> RecurrenceLine:
        moving_ms = 2 * 4 * self._num_values(place.worker.tp) / place.bytes_per_ms
        return RecurrenceLine(0.0, moving_ms, moving_ms / _CHUNK)

    def _value_width(self, tp: int) -> int:
        return self.sizes.num_value_heads // tp * self.sizes.value_size

    def _num_channels(self, tp: int) -> int:
        """Queries, keys and values, which all pass through the convolution."""
        return 2 * (self.sizes.num_key_heads // tp) * self.sizes.key_size + self._value_width(tp)

    def _num_values(self, tp: int) -> int:
        return self._value_width(tp) * self.sizes.key_size
