"""On a CPU, a token's logits depend on its sequence alone: not by one bit on anything else."""

import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.engine.checkpoint import open_checkpoint
from splitserve.engine.cpu.runner import CpuRunner
from splitserve.engine.cpu.target import HAS_VNNI, may_use_tiles
from splitserve.engine.runner import Chunk
from splitserve.errors import BadInput
from tests.splitserve.engine.checkpoints import BOS, GREEDY, logits_after, random_tokens

LENGTH = 270  # more than one pass holds
TOKENS = [BOS, *random_tokens(LENGTH - 1)]
MODES = {
    "exact": {"amx": False},
    "fast": {"amx": False, "vnni": False, "int8": True, "bf16_kv": True},
    "fast-vnni": {"amx": False, "int8": True, "bf16_kv": True},
    "exact-amx": {},
    "fast-amx": {"int8": True, "bf16_kv": True},
}


@pytest.fixture(scope="module", params=MODES)
def mode(request):
    if "amx" in request.param and not may_use_tiles():
        pytest.skip("needs a CPU with AMX")
    if "vnni" in request.param and not HAS_VNNI:
        pytest.skip("needs a CPU with AVX-512 VNNI")
    return MODES[request.param]


@pytest.fixture(scope="module")
def decoded(odd_model, mode):
    """The logits of every token, computed one token at a time."""
    runner = CpuRunner(open_checkpoint(odd_model), 17, 16, **mode)
    return logits_after(runner, TOKENS, range(1, LENGTH + 1), list(range(17)))


@settings(max_examples=15)
@given(
    ends_by_sequence=st.lists(
        st.lists(st.integers(1, LENGTH), min_size=1, max_size=5, unique=True).map(sorted),
        min_size=1,
        max_size=14,
    ),
    block_size=st.sampled_from([1, 7, 16, 64]),
    num_threads=st.integers(1, 3),
    stale=st.sampled_from([np.nan, np.inf, -3e38]),
    seed=st.integers(0, 99),
)
def test_chunks_batches_blocks_threads_and_stale_memory_change_nothing(
    odd_model, mode, decoded, ends_by_sequence, block_size, num_threads, stale, seed
):
    rng = np.random.default_rng(seed)
    num_blocks = len(ends_by_sequence) * -(-LENGTH // block_size)
    tables = rng.permutation(num_blocks).reshape(len(ends_by_sequence), -1).tolist()
    checkpoint = open_checkpoint(odd_model)
    runner = CpuRunner(checkpoint, num_blocks, block_size, num_threads=num_threads, **mode)
    runner.pool[:] = stale
    for step in range(max(map(len, ends_by_sequence))):
        chunks = []
        for ends, table in zip(ends_by_sequence, tables, strict=True):
            if step < len(ends):
                start = ends[step - 1] if step else 0
                sampling = GREEDY if step == len(ends) - 1 or rng.random() < 0.5 else None
                chunks.append(Chunk(TOKENS[start : ends[step]], start, table, sampling))
        rows = [chunk.start + len(chunk.token_ids) - 1 for chunk in chunks if chunk.sampling]
        assert runner.logits(chunks).tobytes() == decoded[rows].tobytes()


@pytest.mark.parametrize("batch_size", [*range(1, 15), 17, 33, 260])
def test_a_batch_of_decodes_of_any_size_changes_nothing(odd_model, mode, decoded, batch_size):
    runner = CpuRunner(open_checkpoint(odd_model), 3 * batch_size, 16, **mode)
    tables = np.arange(3 * batch_size).reshape(-1, 3).tolist()
    sequences = [(1 + row * 5 % 47, table) for row, table in enumerate(tables)]
    runner.run([Chunk(TOKENS[:length], 0, table, None) for length, table in sequences])
    logits = runner.logits([Chunk([TOKENS[n]], n, table, GREEDY) for n, table in sequences])
    assert logits.tobytes() == decoded[[length for length, _ in sequences]].tobytes()


def test_blocks_copied_to_another_runner_continue_the_sequence(odd_model, mode, decoded):
    source, target = (CpuRunner(open_checkpoint(odd_model), 8, 16, **mode) for _ in range(2))
    source.run([Chunk(TOKENS[:40], 0, [5, 0, 3], None)])
    step = [Chunk([TOKENS[40]], 40, [7, 2, 1], GREEDY)]
    assert target.logits(step).tobytes() != decoded[40].tobytes()
    size = source.kv.block_bytes
    for old, new in zip([5, 0, 3], [7, 2, 1], strict=True):
        ctypes.memmove(target.kv.address + new * size, source.kv.address + old * size, size)
    assert target.logits(step).tobytes() == decoded[40].tobytes()


def test_a_step_writes_only_its_own_blocks(odd_model):
    runner = CpuRunner(open_checkpoint(odd_model), 5, 7)
    runner.pool[:] = 42
    runner.run([Chunk(TOKENS[:14], 0, [3, 1, 2], GREEDY)])
    assert (runner.pool[[0, 2, 4]] == 42).all()
    assert (runner.pool[[1, 3]] != 42).all()


@pytest.mark.parametrize(
    ("chunk", "complaint"),
    [
        (Chunk([1], 0, [4], GREEDY), "no such block"),
        (Chunk([1], 0, [-1], GREEDY), "no such block"),
        (Chunk([320], 0, [0], GREEDY), "no such token"),
        (Chunk([1], 16, [0], GREEDY), "too few blocks"),
    ],
)
def test_nothing_unchecked_becomes_an_address(tiny_model, chunk, complaint):
    with pytest.raises(AssertionError, match=complaint):
        CpuRunner(open_checkpoint(tiny_model), 4, 16).run([chunk])


def test_a_pool_larger_than_memory_is_refused(tiny_model):
    with pytest.raises(BadInput, match="lower --kv-blocks"):
        CpuRunner(open_checkpoint(tiny_model), 10**12, 16)
