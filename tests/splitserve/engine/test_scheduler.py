"""The real scheduler, over a runner whose every token depends on all the KV before it."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.config.deployment import EngineSettings, Scheduling, WorkerGroup
from splitserve.config.layout import Pool, Role
from splitserve.engine.blocks import BlockAllocator
from splitserve.engine.emulated import EmulatedRunner
from splitserve.engine.ranks import WorkerScheduler
from splitserve.engine.runner import Chunk, Sampling
from splitserve.engine.sequence import Sequence

VOCAB_SIZE = 1000


def scheduler_of(num_blocks, block_size, max_batch_size, max_num_tokens, num_ranks=1, **engine):
    """The counts are one rank's."""
    settings = EngineSettings(
        max_batch_size=num_ranks * max_batch_size,
        max_num_tokens=num_ranks * max_num_tokens,
        max_seq_len=num_blocks * block_size,
        block_size=block_size,
        num_blocks=num_ranks * num_blocks,
        **engine,
    )
    pool = Pool(Role.AGGREGATED, 1, attention_dp=num_ranks)
    return WorkerScheduler(WorkerGroup(pool=pool, engine=settings))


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
    num_ranks=st.sampled_from([1, 1, 3]),
    num_drafts=st.sampled_from([0, 0, 2]),
    scheduling=st.builds(Scheduling, prefill_first=st.booleans(), overlaps_steps=st.booleans()),
)
def test_every_sequence_ends_exact_and_every_block_has_one_owner(
    seed, block_size, num_blocks, max_batch_size, max_num_tokens, num_ranks, num_drafts, scheduling
):
    rng, capacity = random.Random(seed), block_size * num_blocks
    max_num_tokens = max(max_num_tokens, 1 + num_drafts)
    engine = {"num_drafts": num_drafts, "acceptance": 0.8, "scheduling": scheduling}
    scheduler = scheduler_of(
        num_blocks, block_size, max_batch_size, max_num_tokens, num_ranks, **engine
    )
    allocator, num_blocks = scheduler.blocks, num_ranks * num_blocks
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
        for index, rank in enumerate(scheduler.ranks):
            chunks = [
                c for s, c in zip(step.sequences, step.chunks, strict=True) if s.rank == index
            ]
            drafts = sum(num_drafts for sequence in step.decoding if sequence.rank == index)
            assert sum(len(chunk.token_ids) for chunk in chunks) + drafts <= max_num_tokens
            assert len(rank.running) + len(rank.pulling) <= max_batch_size
        owned = [block for sequence in expected for block in sequence.blocks]
        assert len(set(owned)) == len(owned) == num_blocks - allocator.num_free
        if expected and rng.random() < 0.03:  # while the step runs
            scheduler.cancel(rng.choice(list(expected)))
        scheduler.record(step, runner.run(step.chunks))
        for _ in range(step.gain - 1):
            draft = step.next_draft()
            scheduler.record(draft, runner.run(draft.chunks))
        if pulls and rng.random() < 0.5:
            sequence, arrived = pulls.pop(rng.randrange(len(pulls))), rng.random() < 0.8
            written = sequence.tokens[:-1] if arrived else [0] * (len(sequence.tokens) - 1)
            runner.run([Chunk(written, 0, sequence.blocks, None)])
            scheduler.end_pull(sequence, arrived=arrived)
        if len(expected) == 12 and not any(rank.num_sequences for rank in scheduler.ranks):
            break
    assert allocator.num_free == num_blocks and not any(
        rank.num_sequences for rank in scheduler.ranks
    )
    for sequence, tokens in expected.items():
        cut = len(sequence.tokens) if sequence.finish_reason == "cancelled" else None
        assert sequence.tokens == tokens[:cut]


def test_decodes_go_before_a_long_prompt_which_is_chunked():
    scheduler = scheduler_of(100, 4, max_batch_size=4, max_num_tokens=8)
    scheduler.add(Sequence([1, 2], 9))
    scheduler.record(scheduler.schedule(), [3])
    scheduler.add(Sequence(list(range(20)), 9))
    chunks = scheduler.schedule().chunks
    assert [(len(c.token_ids), c.sampling is not None) for c in chunks] == [(1, True), (7, False)]


def test_with_prefill_first_decodes_wait_for_the_whole_prompt():
    scheduler = scheduler_of(100, 4, 4, 8, scheduling=Scheduling(prefill_first=True))
    scheduler.add(Sequence([1, 2], 9))
    scheduler.record(scheduler.schedule(), [3])
    scheduler.add(Sequence(list(range(12)), 9))
    sizes = []
    for _ in range(3):
        step = scheduler.schedule()
        scheduler.record(step, [3, 3])
        sizes.append([len(chunk.token_ids) for chunk in step.chunks])
    assert sizes == [[8], [4], [1, 1]]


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
