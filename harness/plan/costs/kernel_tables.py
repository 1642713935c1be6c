"""The one reader of aiconfigurator-core's tables of measured TensorRT-LLM kernel times."""

import importlib.util
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.config.spec import Weights

Floats = NDArray[np.float64]
Table = dict[str, Floats]

_GEMM_DTYPES: dict[Weights, str] = {
    "nvfp4": "nvfp4",
    "fp8": "fp8",
    "bf16": "bfloat16",
    "int8": "sq",
}
_BEYOND_L2_BYTES = 200e6


class Heads(NamedTuple):
    """The attention heads on one GPU."""

    num_query: int
    num_kv: int
    size: int


class AttentionLine(NamedTuple):
    """One layer's attention: a launch, a cost a token fed, and a cost a query-key pair."""

    launch_ms: float
    token_ms: float
    pair_ms: float


def gemm_ms(system: str, weights: Weights, rows: Floats, n: int, k: int) -> Floats:
    """Times of a `rows` x `k` by `k` x `n` product, from the nearest measured shapes."""
    table = _read(system, "gemm", "gemm", gemm_dtype=_GEMM_DTYPES[weights])
    shapes = _gemm_shapes(system, weights)
    distances = np.hypot(*np.log(shapes / (n, k)).T)
    nearest = np.argsort(distances, kind="stable")[:4]
    logs = []
    for near_n, near_k in shapes[nearest]:
        chosen = np.flatnonzero((table["n"] == near_n) & (table["k"] == near_k))
        chosen = chosen[np.argsort(table["m"][chosen])]
        times = _extended(rows, table["m"][chosen], table["latency"][chosen])
        logs.append(np.log(times * n * k / (near_n * near_k)))
    # One shape's kernel can be an outlier, so even an exact match shares with its neighbours.
    return np.asarray(np.exp(np.average(logs, axis=0, weights=1 / (distances[nearest] + 0.1))))


def prefill_attention(system: str, heads: Heads, kv_dtype: str) -> AttentionLine:
    table = _read(
        system, "attention", "context_attention", kv_cache_dtype=kv_dtype, attn_dtype=kv_dtype
    )
    table, found = _nearest_heads(table, heads)
    tokens = table["batch_size"] * table["isl"]
    usual = (table["isl"] >= 128) & (tokens <= 32768)
    line = _fit(table["latency"][usual], tokens[usual], (tokens * table["isl"] / 2)[usual])
    scale = heads.num_query * heads.size / (found.num_query * found.size)
    return AttentionLine(line.launch_ms, line.token_ms * scale, line.pair_ms * scale)


def decode_attention(system: str, heads: Heads, kv_dtype: str) -> AttentionLine:
    table = _read(system, "attention", "generation_attention", kv_cache_dtype=kv_dtype)
    table, found = _nearest_heads(table, heads)
    batch, context = table["batch_size"], table["step"] + 1
    # The tables time one layer again and again, so a small KV comes from the L2 cache, at up to
    # twice the memory's speed. In a real step the other layers have pushed it out.
    kv_bytes = batch * context * 2 * found.num_kv * found.size * (1 if kv_dtype == "fp8" else 2)
    usual = (batch >= 16) & (context >= 128) & (context <= 8192)
    usual &= kv_bytes >= min(_BEYOND_L2_BYTES, kv_bytes[usual].max() / 2.1)
    launch_ms = float(np.quantile(table["latency"], 0.1))
    times = table["latency"][usual] - launch_ms
    line = _fit(times, batch[usual], (batch * context)[usual], with_launch=False)
    scale = heads.num_kv * heads.size / (found.num_kv * found.size)
    return AttentionLine(launch_ms, line.token_ms * scale, line.pair_ms * scale)


def all_reduce_ms(system: str, num_gpus: int, num_values: Floats) -> Floats:
    table = _read(system, "comm", "custom_allreduce")
    measured = min(np.unique(table["num_gpus"]), key=lambda count: abs(np.log(count / num_gpus)))
    chosen = np.flatnonzero(table["num_gpus"] == measured)
    chosen = chosen[np.argsort(table["message_size"][chosen])]
    times = _extended(num_values, table["message_size"][chosen], table["latency"][chosen])
    # Each GPU of a ring moves (n - 1) / n of the message.
    return np.asarray(times * (1 - 1 / num_gpus) / (1 - 1 / measured))


def _extended(wanted: Floats, sizes: Floats, times: Floats) -> Floats:
    """Interpolate; past the largest measured size, time is proportional to size."""
    return np.asarray(np.interp(wanted, sizes, times) * np.maximum(1, wanted / sizes[-1]))


def _fit(times: Floats, tokens: Floats, pairs: Floats, with_launch: bool = True) -> AttentionLine:
    """Least relative error, with no negative term."""
    terms = np.column_stack([np.full_like(times, with_launch), tokens, pairs]) / times[:, None]
    while True:
        solution = np.linalg.lstsq(terms, np.ones_like(times))[0]
        if solution.min() > -1e-15:
            return AttentionLine(*(max(0.0, float(value)) for value in solution))
        terms[:, solution.argmin()] = 0


def _nearest_heads(table: Table, heads: Heads) -> tuple[Table, Heads]:
    shapes = np.column_stack([table["num_heads"], table["num_key_value_heads"], table["head_dim"]])
    distances = np.abs(np.log(shapes / heads)).sum(axis=1) + 1e3 * (table["window_size"] != 0)
    found = shapes[distances.argmin()]
    chosen = (shapes == found).all(axis=1) & (table["window_size"] == 0)
    return {name: column[chosen] for name, column in table.items()}, Heads(*map(int, found))


@cache
def _gemm_shapes(system: str, weights: Weights) -> Floats:
    table = _read(system, "gemm", "gemm", gemm_dtype=_GEMM_DTYPES[weights])
    keys, counts = np.unique(table["n"] * 2**20 + table["k"], return_counts=True)
    return np.column_stack(np.divmod(keys[counts >= 0.8 * counts.max()], 2**20))


@cache
def _read(system: str, folder: str, kernel: str, **wanted: str) -> Table:
    """The numeric columns of the rows whose text columns are as `wanted`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Only its data is used: importing the package would load pandas and take seconds.
    package = importlib.util.find_spec("aiconfigurator_core")
    assert package is not None and package.origin is not None
    root = Path(package.origin).parent / "systems" / "data" / system / folder / "trtllm"
    version = "1.0.0" if system == "a100_sxm" else "1.3.0rc20"
    table = pq.ParquetFile(root / version / f"{kernel}_perf.parquet").read(use_threads=False)
    chosen = np.ones(table.num_rows, dtype=bool)
    for name, value in wanted.items():
        chosen &= np.array(table[name].to_pylist()) == value
    return {
        field.name: np.array(table[field.name].to_pylist(), dtype=np.float64)[chosen]
        for field in table.schema
        if pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
    }
