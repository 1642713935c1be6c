"""Attention kernels, each reduced to a line: grouped-query and latent, for prefill and decode."""

from functools import cache
from typing import NamedTuple

import numpy as np

from harness.plan.costs.steady import Floats
from harness.plan.costs.tables.files import Source, Table, fit_terms, measured, rows_of, where
from splitserve.config.spec import KvDtype

KV_BYTES: dict[KvDtype, int] = {"fp8": 1, "bf16": 2}
_DTYPES: dict[KvDtype, str] = {"fp8": "fp8", "bf16": "bfloat16"}
_BEYOND_L2_BYTES = 200e6
# The latent tables are of DeepSeek's shape: the values cached a token, and a head's key and value.
_LATENT_VALUES, _LATENT_HEAD_VALUES = 576, 320


class Heads(NamedTuple):
    num_query: int
    num_kv: int
    size: int


class AttentionLine(NamedTuple):
    """One layer's attention: a launch, a cost a token fed, and a cost a query-key pair."""

    launch_ms: float
    token_ms: float
    pair_ms: float

    def scaled(self, factor: float) -> "AttentionLine":
        return AttentionLine(self.launch_ms, self.token_ms * factor, self.pair_ms * factor)


@cache
def prefill_attention(source: Source, heads: Heads, kv_dtype: KvDtype) -> AttentionLine:
    """Heads are one GPU's. An fp8 cache is multiplied in fp8 by the engines that can."""
    kernel, dtype = "context_attention", _DTYPES[kv_dtype]
    table = rows_of(source, kernel, kv_cache_dtype=dtype, attn_dtype=dtype)
    table, found = _nearest_heads(table or _of_dtype(source, kernel, kv_dtype)[0], heads)
    return _prefill_line(table).scaled(heads.num_query * heads.size / found.num_query / found.size)


@cache
def decode_attention(source: Source, heads: Heads, kv_dtype: KvDtype) -> AttentionLine:
    table, found_dtype = _of_dtype(source, "generation_attention", kv_dtype)
    table, found = _nearest_heads(table, heads)
    found_bytes = 2 * found.num_kv * found.size * KV_BYTES[found_dtype]
    wanted_bytes = 2 * heads.num_kv * heads.size * KV_BYTES[kv_dtype]
    return _decode_line(table, found_bytes).scaled(wanted_bytes / found_bytes)


@cache
def latent_prefill(
    source: Source, num_heads: int, head_values: int, kv_dtype: KvDtype
) -> AttentionLine:
    table, found = _nearest_count(_of_dtype(source, "context_mla", kv_dtype)[0], num_heads)
    return _prefill_line(table).scaled(num_heads * head_values / (found * _LATENT_HEAD_VALUES))


@cache
def latent_decode(
    source: Source, num_heads: int, num_values: int, kv_dtype: KvDtype
) -> AttentionLine:
    """With few heads the kernel waits for memory, so only more than were measured cost more."""
    table, found_dtype = _of_dtype(source, "generation_mla", kv_dtype)
    table, found = _nearest_count(table, num_heads)
    line = _decode_line(table, _LATENT_VALUES * KV_BYTES[found_dtype])
    beyond = max(1.0, num_heads / found) if found >= 64 else 1.0
    return line.scaled(beyond * num_values / _LATENT_VALUES)


def _of_dtype(source: Source, kernel: str, kv_dtype: KvDtype) -> tuple[Table, KvDtype]:
    """A GPU that was not measured with an fp8 cache has only its bf16 times."""
    if any(rows_of(each, kernel, kv_cache_dtype=_DTYPES[kv_dtype]) for each in source.and_others()):
        return measured(source, kernel, kv_cache_dtype=_DTYPES[kv_dtype]), kv_dtype
    return measured(source, kernel, kv_cache_dtype=_DTYPES["bf16"]), "bf16"


def _prefill_line(table: Table) -> AttentionLine:
    tokens = table["batch_size"] * table["isl"]
    usual = (table["isl"] >= 128) & (tokens <= 32768)
    return _fit(table["latency"][usual], tokens[usual], (tokens * table["isl"] / 2)[usual])


def _decode_line(table: Table, token_bytes: int) -> AttentionLine:
    batch, context = table["batch_size"], table["step"] + 1
    # The tables time one layer again and again, so a small KV comes from the L2 cache, at up to
    # twice the memory's speed. In a real step the other layers have pushed it out.
    kv_bytes = batch * context * token_bytes
    usual = (batch >= 16) & (context >= 128) & (context <= 8192)
    usual &= kv_bytes >= min(_BEYOND_L2_BYTES, kv_bytes[usual].max() / 2.1)
    launch_ms = float(np.quantile(table["latency"], 0.1))
    times = table["latency"][usual] - launch_ms
    line = _fit(times, batch[usual], (batch * context)[usual], with_launch=False)
    return line._replace(launch_ms=launch_ms)


def _fit(times: Floats, tokens: Floats, pairs: Floats, with_launch: bool = True) -> AttentionLine:
    terms = np.column_stack([np.full_like(times, with_launch), tokens, pairs])
    return AttentionLine(*fit_terms(terms, times, times))


def _nearest_heads(table: Table, heads: Heads) -> tuple[Table, Heads]:
    shapes = np.column_stack([table["num_heads"], table["num_key_value_heads"], table["head_dim"]])
    has_window = table.get("window_size", 0 * table["latency"]) != 0
    found = shapes[(np.abs(np.log(shapes / heads)).sum(axis=1) + 1e3 * has_window).argmin()]
    return where(table, (shapes == found).all(axis=1) & ~has_window), Heads(*map(int, found))


def _nearest_count(table: Table, num_heads: int) -> tuple[Table, int]:
    counts = table["num_heads"]
    found = counts[np.abs(np.log(counts / num_heads)).argmin()]
    return where(table, counts == found), int(found)
