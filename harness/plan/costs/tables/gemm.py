"""GEMMs: a dense layer's, and those of routed experts."""

from functools import cache
from typing import NamedTuple

import numpy as np

from harness.plan.costs.gpus import GPUS, Gpu
from harness.plan.costs.steady import Floats
from harness.plan.costs.tables.files import Source, Table, curve, measured, rows_of, where
from splitserve.config.quantization import BF16, BLOCK_FP8, Precision
from splitserve.config.spec import Weights

# The tables' names for each precision.
_GEMM_DTYPES: dict[Weights, str] = {
    "nvfp4": "nvfp4",
    "fp8": "fp8",
    "bf16": "bfloat16",
    "int8": "sq",
    "int4": "int4_wo",
}
_EXPERT_DTYPES: dict[str, Weights] = {
    "nvfp4": "nvfp4",
    "w4a8_mxfp4_mxfp8": "mxfp4",
    "w4a16_mxfp4": "mxfp4",
    "fp8_block": "fp8",
    "fp8": "fp8",
    "bfloat16": "bf16",
    "int4_wo": "int4",
}
# The columns that hold an `ExpertShape`.
_COLUMNS = ("hidden_size", "inter_size", "topk", "num_experts", "moe_tp_size", "moe_ep_size")
_ROUTING = "power_law_1.01"  # the mildest of the tables' uneven routings
# A table whose smallest GEMM is slower than this timed Python's launches, and not the GPU.
_MOST_LAUNCH_MS = 0.03
_EXPERTS_LAUNCH_MS = 0.02
_MOST_OVER_ROOFLINE = 5  # nearly every table of experts is within 2, and vLLM's fp8 on Hopper at 7
_INT4_GROUP = 32  # in the experts' tables


class ExpertShape(NamedTuple):
    width: int
    inner_width: int
    num_chosen: int  # by each token
    num_experts: int
    tp: int  # each expert is sliced this many ways
    ep: int

    @property
    def values_each(self) -> float:
        return 3 * self.width * self.inner_width / self.tp

    @property
    def num_local(self) -> int:
        return -(-self.num_experts // self.ep)

    def num_touched(self, num_tokens: Floats) -> Floats:
        """The experts of one GPU that a step reads, if tokens are routed evenly."""
        missed = (1 - self.num_chosen / self.num_experts) ** num_tokens
        return np.asarray(self.num_local * (1 - missed))


def has_gemms(source: Source, precision: Precision) -> bool:
    dtype = _GEMM_DTYPES.get(precision.weights, "")
    return any(rows_of(each, "gemm", gemm_dtype=dtype) for each in source.and_others())


def gemm_ms(source: Source, gpu: Gpu, precision: Precision, rows: Floats, n: int, k: int) -> Floats:
    """A precision with no table has the times of the one that it computes in, by roofline."""
    if has_gemms(source, precision):
        return _measured_gemm_ms(source, precision, rows, n, k)
    found = BLOCK_FP8 if gpu.computes_in(precision.weights) == "fp8" else BF16
    multiply_s = 2 * rows / (gpu.peak_tflops(found.weights) * 1e3)
    wanted_s, found_s = (
        each.bytes_each / gpu.memory_gb_per_s + multiply_s for each in (precision, found)
    )
    return np.asarray(_measured_gemm_ms(source, found, rows, n, k) * wanted_s / found_s)


def _measured_gemm_ms(source: Source, precision: Precision, rows: Floats, n: int, k: int) -> Floats:
    """Times of a `rows` x `k` by `k` x `n` GEMM, from the nearest measured shapes.

    The time of the table's smallest GEMM is taken off. It is mostly the launch of a separate
    kernel that quantizes the input, which an engine fuses into the kernel before.
    """
    dtype = _GEMM_DTYPES[precision.weights]
    if precision.is_block_fp8 and _is_usable(source, "fp8_block"):
        dtype = "fp8_block"
    table = measured(source, "gemm", gemm_dtype=dtype)
    shapes, launch_ms = _gemm_shapes(source, dtype)
    distances = np.hypot(*np.log(shapes / (n, k)).T)
    nearest = np.argsort(distances, kind="stable")[:4]
    scaled = []
    for near_n, near_k in shapes[nearest]:
        times = curve(where(table, (table["n"] == near_n) & (table["k"] == near_k)), "m", rows)
        scaled.append(np.maximum(times - launch_ms, 1e-4) * n * k / (near_n * near_k))
    # One shape's kernel can be an outlier, so even an exact match shares with its neighbours.
    shares = 1 / (distances[nearest] + 0.1)
    return np.asarray(np.exp(np.average(np.log(scaled), axis=0, weights=shares)))


def has_experts(source: Source, precision: Precision) -> bool:
    dtypes = [dtype for dtype, weights in _EXPERT_DTYPES.items() if weights == precision.weights]
    return any(len(_expert_shapes(each, dtype)) for each in source.and_others() for dtype in dtypes)


def experts_ms(
    source: Source, gpu: Gpu, precision: Precision, shape: ExpertShape, num_tokens: Floats
) -> Floats:
    """The busiest GPU's time for a worker's tokens: the nearest measured case, scaled by roofline.

    Where the tables have two kernels for a case, the engine is taken to choose the faster.
    """
    like = precision
    if precision.weights == "mxfp8":  # no table has it. Where it is widened, int4's kernels run it
        like = BLOCK_FP8 if gpu.computes_in("mxfp8") == "fp8" else Precision("int4")
    options, second_best = [], ("w4a16_mxfp4", "fp8" if like.is_block_fp8 else "fp8_block")
    for rank, each in enumerate(source.and_others()):
        for dtype, found_weights in _EXPERT_DTYPES.items():
            shapes = _expert_shapes(each, dtype)
            if len(shapes) and (found_weights != "int4" or like.weights == "int4"):
                distances = np.abs(_expert_traits(shapes) - _expert_traits(np.array([shape])))
                distances = distances.sum(axis=1) + 0.3 * (rank > 0)
                distances += 10 * (found_weights != like.weights) + 0.4 * (dtype in second_best)
                index = int(distances.argmin())
                options.append((distances[index], each, dtype, ExpertShape(*shapes[index])))
    _, each, dtype, found = min(options, key=lambda option: option[0])  # a tie: the first engine
    table = rows_of(each, "moe", moe_dtype=dtype, distribution=_ROUTING)
    chosen = np.logical_and.reduce([table[c] == v for c, v in zip(_COLUMNS, found, strict=True)])
    scale = _roofline_ms(gpu, precision, shape, num_tokens)
    scale /= _roofline_ms(gpu, Precision(_EXPERT_DTYPES[dtype], _INT4_GROUP), found, num_tokens)
    return curve(where(table, chosen), "num_tokens", num_tokens) * scale


def _expert_traits(shapes: Floats) -> Floats:
    width, inner_width, num_chosen, num_experts, tp, ep = shapes.T
    return np.asarray(np.log([width, inner_width / tp, num_chosen, num_experts, ep]).T)


def _roofline_ms(gpu: Gpu, precision: Precision, shape: ExpertShape, num_tokens: Floats) -> Floats:
    read = shape.num_touched(num_tokens) * shape.values_each * precision.bytes_each
    routed = num_tokens * shape.num_chosen * shape.num_local / shape.num_experts
    moved = read + routed * 8 * shape.width  # each routed token is gathered, and scattered back
    peak = gpu.peak_tflops(precision.weights)
    multiply_ms = 2 * routed * shape.values_each / (peak * 1e9)
    return np.asarray(_EXPERTS_LAUNCH_MS + moved / (gpu.memory_gb_per_s * 1e6) + multiply_ms)


@cache
def _expert_shapes(source: Source, dtype: str) -> Floats:
    table = rows_of(source, "moe", moe_dtype=dtype, distribution=_ROUTING)
    if not table or _is_fallback(table, source, dtype):
        return np.empty(0)
    large = table["num_tokens"] == 4096  # some cases end early
    return np.unique(np.column_stack([table[name][large] for name in _COLUMNS]), axis=0)


def _is_fallback(table: Table, source: Source, dtype: str) -> bool:
    """Whether a step that only reads its experts usually takes several times its roofline."""
    gpu = next(each for each in GPUS.values() if each.table == source.system)
    rows = where(table, (table["num_tokens"] == 64) & (table["moe_ep_size"] == 1))
    precision = Precision(_EXPERT_DTYPES[dtype], _INT4_GROUP)
    least_ms = [
        _roofline_ms(gpu, precision, ExpertShape(*shape), rows["num_tokens"][0])
        for shape in zip(*(rows[name] for name in _COLUMNS), strict=True)
    ]
    return bool(least_ms and np.median(rows["latency"] / least_ms) > _MOST_OVER_ROOFLINE)


def _is_usable(source: Source, dtype: str) -> bool:
    has_rows = bool(rows_of(source, "gemm", gemm_dtype=dtype))
    return has_rows and _gemm_shapes(source, dtype)[1] < _MOST_LAUNCH_MS


@cache
def _gemm_shapes(source: Source, dtype: str) -> tuple[Floats, float]:
    """The shapes that were measured in full, and the time of a GEMM too small to matter."""
    table = measured(source, "gemm", gemm_dtype=dtype)
    keys, counts = np.unique(table["n"] * 2**20 + table["k"], return_counts=True)
    shapes = np.column_stack(np.divmod(keys[counts >= 0.8 * counts.max()], 2**20))
    small = (table["m"] <= 64) & (table["n"] <= 1024) & (table["k"] <= 1024)
    return shapes, float(np.median(table["latency"][small]))
