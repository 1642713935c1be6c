"""The real scheduler, over a runner whose every token depends on all the KV before it."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.engine.blocks import BlockAllocator
from splitserve.engine.emulated import EmulatedRunner
from splitserve.engine.runner import Chunk, Sampling
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence

VOCAB_SIZE = 1000


def alone(prompt, max_tokens):
    runner, tokens = EmulatedRunner(1, 1024, VOCAB_SIZE), list(prompt)
    for _ in range(max_tokens):
        tokens += runner.run([Chunk(tokens, 0, [0], Sampling())])
    return tokens


@given(
    seed=st.integers(0, 2**32),
    block_size=st.integers(1, 8),
    num_blocks=st.integers(4, 12),
    max_batch_size=st.integers(1, 6),
    max_num_tokens=st.integers(1, 24),
)
def test_every_sequence_ends_exact_and_every_block_has_one_owner(
    seed, block_size, num_blocks, max_batch_size, max_num_tokens
):
    rng, capacity = random.Random(seed), block_size * num_blocks
    allocator = BlockAllocator(num_blocks, block_size)
    scheduler = Scheduler(allocator, max_batch_size, max_num_tokens)
    runner, expected, pulls = EmulatedRunner(num_blocks, block_size, VOCAB_SIZE), {}, []

    def arrive():
        prompt = [rng.randrange(VOCAB_SIZE) for _ in range(rng.randint(1, capacity - 2))]
        sequence = Sequence(list(prompt), rng.randint(2, capacity - len(prompt)))
        expected[sequence] = alone(prompt, sequence.max_tokens)
        if rng.random() < 0.5:
            sequence.append(expected[sequence][len(prompt)])
            scheduler.add_inbound(sequence)
        else:
            scheduler.add(sequence)

    for _ in range(20_000):
        if len(expected) < 12 and rng.random() < 0.5:
            arrive()
        step = scheduler.schedule()
        pulls += step.to_pull
        assert sum(len(chunk.token_ids) for chunk in step.chunks) <= max_num_tokens
        assert len(scheduler.running) + len(scheduler.pulling) <= max_batch_size
        owned = [block for sequence in expected for block in sequence.blocks]
        assert len(set(owned)) == len(owned) == num_blocks - allocator.num_free
        if expected and rng.random() < 0.03:  # while the step runs
            scheduler.cancel(rng.choice(list(expected)))
        scheduler.record(step, runner.run(step.chunks))
        if pulls and rng.random() < 0.5:
            sequence, arrived = pulls.pop(rng.randrange(len(pulls))), rng.random() < 0.8
            written = sequence.tokens[:-1] if arrived else [0] * (len(sequence.tokens) - 1)
            runner.run([Chunk(written, 0, sequence.blocks, None)])
            scheduler.end_pull(sequence, arrived=arrived)
        if len(expected) == 12 and not scheduler.num_sequences:
            break
    assert allocator.num_free == num_blocks and not scheduler.num_sequences
    for sequence, tokens in expected.items():
        cut = len(sequence.tokens) if sequence.finish_reason == "cancelled" else None
        assert sequence.tokens == tokens[:cut]


def test_decodes_go_before_a_long_prompt_which_is_chunked():
    scheduler = Scheduler(BlockAllocator(100, 4), max_batch_size=4, max_num_tokens=8)
    scheduler.add(Sequence([1, 2], 9))
    scheduler.record(scheduler.schedule(), [3])
    scheduler.add(Sequence(list(range(20)), 9))
    chunks = scheduler.schedule().chunks
    assert [(len(c.token_ids), c.sampling is not None) for c in chunks] == [(1, True), (7, False)]


def test_a_block_cannot_be_freed_twice():
    allocator = BlockAllocator(4, 16)
    blocks = allocator.take(2)
    allocator.give_back(blocks)
    with pytest.raises(AssertionError, match="twice"):
        allocator.give_back(blocks)


@given(st.lists(st.integers(-6, 6), max_size=60))
def test_the_allocator_never_lends_a_block_that_is_out(changes):
    allocator, held = BlockAllocator(16, 4), []
    for change in changes:
        if change < 0:
            allocator.give_back(held[:-change])
            del held[:-change]
        else:
            held += allocator.take(min(change, allocator.num_free))
        assert len(set(held)) == len(held) == 16 - allocator.num_free
        assert set(held) <= set(range(16))
