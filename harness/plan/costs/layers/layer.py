"""What every kind of layer answers, and the pieces that several kinds share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cache
from typing import NamedTuple

import numpy as np

from harness.plan.costs.gpus import GPUS, Gpu
from harness.plan.costs.steady import Floats, MeanRequest
from harness.plan.costs.tables import exchange
from harness.plan.costs.tables.files import Source
from harness.plan.costs.tables.gemm import gemm_ms, has_gemms
from splitserve.config.deployment import ExpertKernels
from splitserve.config.engines import Kernels
from splitserve.config.quantization import BF16, USUAL_BLOCK, Precision
from splitserve.config.spec import Device
from splitserve.config.worker_shape import WorkerShape

# Kernels work in tiles of rows, so time jumps just past each multiple of this.
TILE_ROWS = 256
# The tokens of one attention-dp rank at which a layer is timed.
TOKEN_COUNTS = (
    *(1, 2, 4, 8, 16, 32, 64, 128, 192),
    *(rows + past for rows in range(TILE_ROWS, 2048, TILE_ROWS) for past in (0, 1)),
    *(2048, 3072, 4096, 8192, 16384),
)
COUNTS = np.array(TOKEN_COUNTS, np.float64)
MEMORY_EFFICIENCY = 0.88  # what the best kernels in the tables reach on data that is not cached


class Placement(NamedTuple):
    """Where and how a layer runs."""

    worker: WorkerShape
    kernels: Kernels
    num_drafts: int = 0
    experts: ExpertKernels = ExpertKernels()

    @property
    def gpu(self) -> Gpu:
        return GPUS[self.worker.device]

    @property
    def source(self) -> Source:
        return Source(self.gpu.table, self.kernels)

    def narrows(self, precision: Precision) -> bool:
        """Whether a GEMM of such weights quantizes its input."""
        return self.gpu.computes_in(precision.weights) != "bf16"

    def has_gemms(self, precision: Precision) -> bool:
        return has_gemms(self.source, precision)

    @property
    def bytes_per_ms(self) -> float:
        return self.gpu.memory_gb_per_s * 1e6 * MEMORY_EFFICIENCY


class Matrix(NamedTuple):
    """One GPU's share of a weight matrix."""

    num_outputs: int
    num_inputs: int
    precision: Precision = BF16

    @property
    def num_values(self) -> int:
        return self.num_outputs * self.num_inputs


def _zeros() -> Floats:
    return 0 * COUNTS


@dataclass(frozen=True)
class LayerTime:
    """Kernel times of one rank, before any fitted constant. Curves are over `TOKEN_COUNTS`."""

    num_kernels: float = 0  # in a decode step
    num_prefill_kernels: float = 0  # the further ones of a step with prompt tokens
    gemms_ms: Floats = field(default_factory=_zeros)
    fp4_gemms_ms: Floats = field(default_factory=_zeros)
    experts_ms: Floats = field(default_factory=_zeros)  # with every rank at that many tokens
    all_reduce_ms: Floats = field(default_factory=_zeros)
    all_to_all_ms: Floats = field(default_factory=_zeros)
    num_network_trips: float = 0  # exchanges that leave the NVLink domain
    num_gather_hops: float = 0  # the sends, one after another, that gather and scatter tokens
    step_ms: float = 0.0
    token_ms: float = 0.0  # norms, residuals and activations
    sample_ms: float = 0.0  # for each token that is sampled
    # Attention, in the terms of `StepCosts`.
    prefill_step_ms: float = 0.0
    prefill_token_ms: float = 0.0
    pair_ms: float = 0.0
    decode_ms: float = 0.0
    context_token_ms: float = 0.0
    # Sparse attention's, as far as they do not grow with the context.
    sparse_prefill_token_ms: float = 0.0
    sparse_decode_ms: float = 0.0

    def __add__(self, other: "LayerTime") -> "LayerTime":
        return LayerTime(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def __mul__(self, count: int) -> "LayerTime":
        return LayerTime(*(getattr(self, f.name) * count for f in fields(self)))


@dataclass(frozen=True)
class Layer(ABC):
    """One block of a model. Sizes are those of one GPU."""

    @abstractmethod
    def time(self, place: Placement, request: MeanRequest) -> LayerTime: ...

    @abstractmethod
    def matrices(self, tp: int) -> list[Matrix]: ...

    @abstractmethod
    def pricing(self, place: Placement) -> tuple[str, bool]:
        """Its kind, in the user's words, and whether a table has that kind's own kernels."""

    def weight_bytes(self, worker: WorkerShape) -> float:
        return weight_bytes(self.matrices(worker.tp))

    def kv_bytes(self, worker: WorkerShape, num_tokens: float) -> float:
        """Of one request of this length."""
        return 0

    def page_bytes(self, worker: WorkerShape) -> float:
        return self.kv_bytes(worker, 1)

    def state_bytes(self, worker: WorkerShape) -> float:
        """What it keeps for one request, whatever its length."""
        return 0

    def in_flight_bytes(self, worker: WorkerShape) -> float:
        """What each token of a step adds to that state, until the step has ended."""
        return 0

    def activation_bytes(self, worker: WorkerShape) -> float:
        """For each of a rank's tokens in a step."""
        return 2 * sum(matrix.num_outputs for matrix in self.matrices(worker.tp))

    def least_ms(self, gpu: Gpu, request: MeanRequest) -> float:
        """One request on one GPU, with arithmetic at its peak and the KV read at its memory's."""
        return least_gemms_ms(gpu, self.matrices(1), request)

    def fault(self, worker: WorkerShape) -> str | None:
        """Why the layer cannot be spread over this worker."""
        return None


class Reach(NamedTuple):
    """The keys that a query at position n reads, as `fixed + share * n`."""

    fixed: float
    share: float

    @classmethod
    def of_decode(cls, most: float, request: MeanRequest) -> "Reach":
        return cls(0.0, 1.0) if request.held <= most else cls(most, 0.0)

    @classmethod
    def of_prefill(cls, most: float, request: MeanRequest) -> "Reach":
        """Exact for the whole of the usual prompt, and for its last token."""
        prompt = 2 * request.pairs / request.prompt
        within = min(most, prompt) / prompt
        return cls(min(most, prompt) * (1 - within), within**2)


def heads_fault(num_heads: int, num_kv_heads: int, tp: int) -> str | None:
    """With fewer KV heads than GPUs, each GPU keeps a copy of one."""
    if num_heads % tp == 0 and (num_kv_heads % tp == 0 or tp % num_kv_heads == 0):
        return None
    kv_heads = f" and {num_kv_heads} KV heads" * (num_kv_heads > 1)
    return f"does not divide the model's {num_heads} attention heads{kv_heads}"


def block_fault(name: str, num_columns: int, num_slices: int) -> str | None:
    """For weights with block scales. vLLM and SGLang refuse this when they load them."""
    if num_slices > 1 and num_columns % (USUAL_BLOCK * num_slices):
        return f"cuts {name} {num_columns} columns within a block of {USUAL_BLOCK} scales"
    return None


def weight_bytes(matrices: Iterable[Matrix]) -> float:
    return sum(each.num_values * each.precision.bytes_each for each in matrices)


def least_gemms_ms(gpu: Gpu, matrices: Iterable[Matrix], request: MeanRequest) -> float:
    token_s = sum(
        2 * each.num_values / gpu.peak_tflops(each.precision.weights) for each in matrices
    )
    return token_s * (request.prompt + request.decodes) / 1e9


def gemms_time(place: Placement, matrices: Iterable[Matrix]) -> LayerTime:
    wide_ms, fp4_ms = _zeros(), _zeros()
    for matrix in matrices:
        total_ms = fp4_ms if matrix.precision.weights == "nvfp4" else wide_ms
        total_ms += _matrix_ms(place.worker.device, place.kernels, matrix)
    return LayerTime(gemms_ms=wide_ms, fp4_gemms_ms=fp4_ms)


@cache
def _matrix_ms(device: Device, kernels: Kernels, matrix: Matrix) -> Floats:
    """A small matrix is timed from the L2 cache, but a real step reads it from memory."""
    place, (n, k, precision) = Placement(WorkerShape(device), kernels), matrix
    measured_ms = gemm_ms(place.source, place.gpu, precision, COUNTS, n, k)
    return np.maximum(measured_ms, weight_bytes([matrix]) / place.bytes_per_ms)


def residual_time(place: Placement, width: int, precision: Precision) -> LayerTime:
    """What ends a block: the all-reduce, the residual, and the next block's norm.

    The tables' narrow gemms include quantizing their input, which an engine fuses into this.
    """
    token_bytes = 2 * (2 if place.narrows(precision) else 4) * width
    own = LayerTime(num_kernels=1, token_ms=token_bytes / place.bytes_per_ms)
    return own + all_reduce_time(place, width) if place.worker.tp > 1 else own


def all_reduce_time(place: Placement, num_values: int) -> LayerTime:
    """Among the tp ranks, of so many 16-bit values a token."""
    tp = place.worker.tp
    return LayerTime(
        num_kernels=1,
        all_reduce_ms=exchange.all_reduce_ms(place.gpu, place.kernels, tp, COUNTS * num_values),
        num_network_trips=tp > place.gpu.domain,
    )
