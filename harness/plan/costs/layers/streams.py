"""What joins a model's blocks: several residual streams, and the inputs of an EAGLE draft."""

from dataclasses import dataclass

import numpy as np

from harness.plan.costs.layers.layer import (
    COUNTS,
    Layer,
    LayerTime,
    Matrix,
    Placement,
    gemms_time,
)
from harness.plan.costs.steady import Floats, MeanRequest
from harness.plan.costs.tables.files import curve, rows_of, where
from splitserve.config.worker_shape import WorkerShape


@dataclass(frozen=True)
class Streams(Layer):
    """Hyper-connections, before and after both of a layer's blocks. Every GPU does all of it."""

    width: int
    num_streams: int

    def time(self, place: Placement, request: MeanRequest) -> LayerTime:
        if (measured_ms := self._measured(place)) is not None:
            return LayerTime(num_prefill_kernels=6, gemms_ms=measured_ms)
        # Around each block the streams are read twice to mix them, and read and written to add.
        moved_bytes = 2 * 4 * self.activation_bytes(place.worker)
        return LayerTime(num_kernels=6, token_ms=moved_bytes / place.bytes_per_ms)

    def matrices(self, tp: int) -> list[Matrix]:
        return [Matrix((2 + self.num_streams) * self.num_streams, self._num_values)] * 2

    def pricing(self, place: Placement) -> tuple[str, bool]:
        return "hyper-connections", self._measured(place) is not None

    def activation_bytes(self, worker: WorkerShape) -> float:
        return 2 * self._num_values

    @property
    def _num_values(self) -> int:
        return self.num_streams * self.width

    def _measured(self, place: Placement) -> Floats | None:
        for source in place.source.and_others():
            halves = [rows_of(source, "mhc_module", op_name=name) for name in ("pre", "post")]
            if all(halves):
                total_ms = 0 * COUNTS
                for table in halves:
                    sizes = table["hc_mult"] * table["hidden_size"]
                    found = sizes[np.abs(np.log(sizes / self._num_values)).argmin()]
                    tokens = COUNTS * self._num_values / found
                    total_ms += curve(where(table, sizes == found), "num_tokens", tokens)
                return total_ms
        return None


@dataclass(frozen=True)
class DraftInputs(Layer):
    """EAGLE-3 joins three of the target's hidden states, and its attention also takes the token."""

    target_width: int
    width: int
    attention_outputs: int

    def time(self, place: Placement, request: MeanRequest) -> LayerTime:
        return LayerTime(num_kernels=3) + gemms_time(place, self.matrices(place.worker.tp))

    def matrices(self, tp: int) -> list[Matrix]:
        return [
            Matrix(self.width, 3 * self.target_width),
            Matrix(-(-self.attention_outputs // tp), self.width),
        ]

    def pricing(self, place: Placement) -> tuple[str, bool]:
        return "feed-forward", True
