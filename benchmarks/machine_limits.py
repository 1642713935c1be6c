"""What one core can do at most: fp32 multiply-adds a second, and bytes read from memory."""

import time
from typing import Any

import numba
import numpy as np
from numba import types

from benchmarks.engine_steps import DECODE_STEPS, PROMPT_TOKENS, Best, Case
from splitserve.config.model_config import ModelConfig
from splitserve.engine.cpu.kernels.emitter import I64, Emitter, Sums, Value
from splitserve.engine.cpu.kernels.primitives import FLOATS, floats, primitive
from splitserve.engine.cpu.memory import Arena, address_of
from splitserve.engine.cpu.target import LANES

_CHAINS = 12
_TURNS = 10_000_000
_READ_BYTES = 1 << 28
_STREAMS = 4


@primitive(types.void, FLOATS, types.int64)
def _multiply_add(emit: Emitter, memory: Value, turns: Value) -> None:
    emit = Emitter(emit.builder, LANES)
    vectors = [emit.load(emit.at(memory, i * LANES)) for i in range(2)]
    sums = Sums(emit, _CHAINS // 2, 2)
    with emit.loop(turns):
        sums.add_products(memory, I64(1), vectors)
    for row, vector, value in sums:
        emit.store(emit.at(memory, 2 * row + vector, LANES), value)


@primitive(types.void, FLOATS)
def _read(emit: Emitter, memory: Value) -> None:
    """Several prefetched streams, which is the fastest that one core reads."""
    emit = Emitter(emit.builder, LANES)
    stream_floats = _READ_BYTES // 4 // _STREAMS - 16 * 17
    sums = Sums(emit, 1, _STREAMS)
    with emit.loop(I64(stream_floats // 16)) as line:
        places = [emit.at(emit.at(memory, line, 16), i * stream_floats) for i in range(_STREAMS)]
        for place in places:
            emit.prefetch(emit.at(place, 160))
        sums.add_products(memory, I64(0), [emit.load(place) for place in places])
    for _, vector, value in sums:
        emit.store(emit.at(memory, vector, LANES), value)


@numba.njit
def _probe(address: int, turns: int) -> None:
    if turns:
        _multiply_add(floats(address), turns)
    else:
        _read(floats(address))


class Limits:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._memory: Any = Arena(_READ_BYTES).take((_READ_BYTES // 4,), np.float32)
        self._memory[:] = 0
        self._best = Best()

    @property
    def flop_per_s(self) -> float:
        return self._best[_TURNS]

    @property
    def bytes_per_s(self) -> float:
        return self._best[0]

    def measure(self) -> None:
        for turns, amount in [(_TURNS, 2 * _TURNS * _CHAINS * LANES), (0, _READ_BYTES)] * 6:
            started = time.perf_counter()
            _probe(address_of(self._memory), turns)
            self._best.note(turns, amount / (time.perf_counter() - started))

    def tokens_per_s(self, case: Case, prompt: int = PROMPT_TOKENS) -> float:
        """The roofline: a step's arithmetic or its reads, whichever takes longer.

        A weight takes 12 bits.
        """
        config = self._config
        layers, width = config.num_hidden_layers, config.hidden_size
        q_width = config.num_attention_heads * config.head_size
        kv_weights = config.kv_values_per_token // layers * width
        layer_weights = (2 * q_width + 3 * config.intermediate_size) * width + kv_weights
        weights = layers * layer_weights + config.vocab_size * width
        if case.is_prefill:
            # Of the last layer, only the keys and values are needed for every token.
            token = (layers - 1) * (layer_weights + q_width * case.size) + kv_weights
            products, kv_bytes = weights + (case.size - 1) * token, 0
        else:
            context = prompt + DECODE_STEPS // 2
            products = case.size * (weights + 2 * layers * q_width * context)
            kv_bytes = 4 * case.size * context * config.kv_values_per_token
        read_s = (1.5 * weights + kv_bytes) / self.bytes_per_s
        return case.size / max(2 * products / self.flop_per_s, read_s)
