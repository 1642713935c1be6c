"""Sparse attention's own kernels: the tables' times of whole modules, less their projections."""

import math
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from harness.plan.costs.layers.layer import Placement
from harness.plan.costs.layers.sparse_shapes import Kind, Precisions, SparseShape, sparse_shape
from harness.plan.costs.steady import Floats
from harness.plan.costs.tables.files import (
    Source,
    Table,
    fit_terms,
    measured_config,
    rows_of,
    where,
    words_of,
)
from harness.plan.costs.tables.gemm import gemm_ms
from splitserve.config.quantization import BF16, BLOCK_FP8
from splitserve.config.spec import KvDtype
from splitserve.config.worker_shape import WorkerShape

Phase = Literal["context", "generation"]

_GEMM_TYPES = {"bfloat16": BF16, "fp8_block": BLOCK_FP8}
# Some tables timed Python's launches, or a fallback kernel. The engines share their best kernels,
# so one that takes this many times as long as another is given the other's times.
_MOST_SLOWER = 1.5
_MOST_OVER_PROJECTIONS = 30  # beyond this, even the fastest table timed a fallback
_USUAL_BATCH, _USUAL_CONTEXT, _MOST_CONTEXT = 16, 8192, 2**17


class SparseLine(NamedTuple):
    """The times of a launch, a token fed, an entry read, and a token of context scanned."""

    launch_ms: float
    token_ms: float
    read_ms: float
    scan_ms: float


class _Case(NamedTuple):
    """The rows of one model at one tp and precision."""

    shape: SparseShape
    tp: int
    rows: Table


@cache
def measured_line(shape: SparseShape, place: Placement, phase: Phase) -> SparseLine | None:
    """From the nearest measured shape. None if no engine's table has this kind on this GPU."""
    tp, sources = place.worker.tp, place.source.and_others()
    one_gpu = Placement(WorkerShape(place.worker.device), place.kernels)
    found = (_line(shape, tp, each, one_gpu, phase) for each in sources)
    if not (lines := [line for line in found if line]):
        return None
    num_tokens = _USUAL_BATCH if phase == "generation" else _USUAL_CONTEXT
    usual = _terms(shape, np.array([_USUAL_CONTEXT / 2]), np.array([num_tokens]))[0]
    times = [float(usual @ line) for line in lines]
    if min(times) > _MOST_OVER_PROJECTIONS * _gemms_ms(shape, tp, place, np.array([num_tokens]))[0]:
        return None
    return lines[0] if times[0] <= _MOST_SLOWER * min(times) else lines[int(np.argmin(times))]


@cache
def _line(
    shape: SparseShape, tp: int, source: Source, place: Placement, phase: Phase
) -> SparseLine | None:
    def distance(case: _Case) -> float:
        sizes = [
            (case.shape.num_heads / case.tp, shape.num_heads / tp),
            (case.shape.width, shape.width),
        ]
        return (
            sum(abs(math.log(found / wanted)) for found, wanted in sizes)
            + 0.3 * (case.shape.precisions.kv != shape.precisions.kv)
            + 0.1 * ((case.shape.precisions.inputs == BF16) != (shape.precisions.inputs == BF16))
        )

    kind: Kind = "dsv4_hca" if shape.kind == "dsv4_window" else shape.kind
    case = min(_cases(source, kind, phase), key=distance, default=None)
    if case is None:
        return None
    found, line = case.shape, _fitted(case, place, phase)
    heads = shape.pair_values(tp) / found.pair_values(case.tp)
    scans = shape.index_values / found.index_values if found.index_values else 0.0
    reads = heads
    if phase == "generation":
        reads = max(heads, 1) * shape.entry_bytes(tp) / found.entry_bytes(case.tp)
    return SparseLine(
        line.launch_ms, line.token_ms * heads, line.read_ms * reads, line.scan_ms * scans
    )


def _fitted(case: _Case, place: Placement, phase: Phase) -> SparseLine:
    rows, shape = case.rows, case.shape
    num_tokens = rows["batch_size"] * rows["isl"]
    gemms_ms = _gemms_ms(shape, case.tp, place, num_tokens)
    # The mean over a chunk's positions, from eight of them.
    positions = rows["step"] + np.outer((np.arange(8) + 0.5) / 8, rows["isl"])
    terms = np.mean([_terms(shape, each, num_tokens) for each in positions], axis=0)
    terms[:, 0] = phase == "generation"  # the prefill steps that are read are too long to show it
    return SparseLine(*fit_terms(terms, rows["latency"] - gemms_ms, rows["latency"]))


def _gemms_ms(shape: SparseShape, tp: int, place: Placement, num_tokens: Floats) -> Floats:
    each_ms = [
        gemm_ms(place.source, place.gpu, precision, num_tokens, n, k)
        for n, k, precision in shape.matrices(tp)
    ]
    return np.asarray(np.sum(each_ms, axis=0))


def _terms(shape: SparseShape, positions: Floats, num_tokens: Floats) -> Floats:
    entries = np.minimum(positions / shape.ratio, shape.top_k) if shape.ratio else 0
    read, scanned = (
        np.minimum(positions, shape.window) + entries,
        positions * bool(shape.index_values),
    )
    return np.column_stack([1 + 0 * read, num_tokens, num_tokens * read, num_tokens * scanned])


@cache
def _cases(source: Source, kind: Kind, phase: Phase) -> list[_Case]:
    family = kind.removesuffix("_skip_indexer")
    kernel = f"{family}_{phase}_module"
    table = rows_of(source, kernel, op_name=kernel + kind.removeprefix(family))
    if not table:
        return []
    # SGLang has a dense kernel for prompts in which there is nothing to choose.
    is_sparse = np.array(
        ["dense" not in name for name in words_of(source, kernel, "kernel_source")]
    )
    usual = (table["step"] <= _MOST_CONTEXT) & is_sparse[table["kernel_source"].astype(int)]
    if phase == "context":
        num_tokens = table["batch_size"] * table["isl"]
        usual &= (table["isl"] >= 1024) & (num_tokens >= 4096) & (num_tokens <= 32768)
    table, names = where(table, usual), ("model", "gemm_type", "kv_cache_dtype")
    keys = np.column_stack([table[name] for name in (*names, "num_heads")]).astype(int)
    cases = []
    for key in np.unique(keys, axis=0):
        model, gemm, kv = (words_of(source, kernel, n)[i] for n, i in zip(names, key, strict=False))
        config, precision = measured_config(model), _GEMM_TYPES.get(gemm)
        if precision and (tp := config.num_attention_heads // int(key[-1])):
            kv_dtype: KvDtype = "fp8" if kv.startswith("fp8") else "bf16"
            shape = sparse_shape(
                config, kind, Precisions(precision, precision, precision, kv_dtype)
            )
            cases.append(_Case(shape, tp, where(table, (keys == key).all(axis=1))))
    return cases
