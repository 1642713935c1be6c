"""What every kind of layer answers, and the kernels that several kinds share."""

from dataclasses import dataclass, field, fields
from typing import Protocol

import numpy as np

from harness.plan.costs import kernel_tables
from harness.plan.costs.gpus import GPUS, WEIGHT_BYTES
from harness.plan.costs.kernel_tables import Floats
from harness.plan.costs.steady import Shape
from splitserve.config.spec import Weights
from splitserve.config.worker_shape import WorkerShape

# Kernels work in tiles of rows, so time jumps just past each multiple of this.
TILE_ROWS = 256
TOKEN_COUNTS = (
    *(1, 32, 64, 128, 192),
    *(rows + past for rows in range(TILE_ROWS, 2048, TILE_ROWS) for past in (0, 1)),
    *(2048, 3072, 4096, 8192, 16384),
)
COUNTS = np.array(TOKEN_COUNTS, np.float64)
MEMORY_EFFICIENCY = 0.88  # what the best kernels in the tables reach on data that is not cached

Matrices = list[tuple[int, int]]  # outputs and inputs


@dataclass(frozen=True)
class LayerTime:
    """Kernel times on one GPU, before any fitted constant. Curves are over `TOKEN_COUNTS`."""

    products_ms: Floats = field(default_factory=lambda: 0 * COUNTS)
    exchange_ms: Floats = field(default_factory=lambda: 0 * COUNTS)
    between_ms: float = 0.0  # for each token: norms, residuals and activations
    launch_ms: float = 0.0
    prefill_step_ms: float = 0.0
    prefill_token_ms: float = 0.0
    pair_ms: float = 0.0
    decode_ms: float = 0.0
    context_token_ms: float = 0.0

    @classmethod
    def total(cls, times: list[tuple[int, "LayerTime"]]) -> "LayerTime":
        return cls(*(sum(n * getattr(time, f.name) for n, time in times) for f in fields(cls)))


class Layer(Protocol):
    """Sizes are of one GPU of the worker."""

    def time(self, worker: WorkerShape) -> LayerTime: ...

    def weight_bytes(self, worker: WorkerShape) -> float: ...

    def kv_bytes_per_token(self, worker: WorkerShape) -> int: ...

    def operations(self, worker: WorkerShape, shape: Shape) -> float:
        """The arithmetic of one request."""


def num_values(matrices: Matrices) -> int:
    return sum(n * k for n, k in matrices)


def bytes_per_ms(worker: WorkerShape) -> float:
    return GPUS[worker.device].memory_gb_per_s * 1e6 * MEMORY_EFFICIENCY


def products_ms(worker: WorkerShape, weights: Weights, matrices: Matrices) -> Floats:
    total_ms = 0 * COUNTS
    for n, k in matrices:
        # A small matrix is timed from the L2 cache, but a real step reads it from memory.
        measured_ms = kernel_tables.gemm_ms(GPUS[worker.device].table, weights, COUNTS, n, k)
        total_ms += np.maximum(measured_ms, n * k * WEIGHT_BYTES[weights] / bytes_per_ms(worker))
    return total_ms


def all_reduce_ms(worker: WorkerShape, width: int) -> Floats:
    if worker.tp == 1:
        return 0 * COUNTS
    return kernel_tables.all_reduce_ms(GPUS[worker.device].table, worker.tp, COUNTS * width)


def norm_ms(worker: WorkerShape, weights: Weights, width: int) -> float:
    """A norm and its residual read and write 16-bit values.

    The tables' narrow products include quantizing their input, which an engine fuses into this.
    """
    return 2 * (4 if weights == "bf16" else 2) * width / bytes_per_ms(worker)
