"""Shared blocks in the real scheduler, over a runner whose every token depends on all its KV."""

import random
from collections import Counter

import pytest

from splitserve.config.deployment import Scheduling
from splitserve.engine.block_hashes import block_hashes
from splitserve.engine.cache_feed import TIERS, CacheFeed
from splitserve.engine.emulated import EmulatedRunner
from splitserve.engine.runner import Chunk
from splitserve.engine.sequence import Sequence
from tests.splitserve.engine.test_scheduler import VOCAB_SIZE, alone, scheduler_of

SALTS = (None, "a", "b")
NUM_REQUESTS = 40


class Index:
    """What a router knows of the worker."""

    def __init__(self):
        self.hashes = {tier: set() for tier in TIERS}
        self.parents = {}

    def stored(self, sequence, start):
        self.add("GPU", sequence.hashes[: sequence.num_published], start)

    def offloaded(self, hashes, start):
        assert set(hashes) <= self.hashes["GPU"]
        self.add("CPU", hashes, start)

    def add(self, tier, hashes, start):
        known = self.hashes[tier]
        assert known.isdisjoint(hashes[start:]) and known.issuperset(hashes[:start])
        known.update(hashes)
        self.parents.update(zip(hashes[1:], hashes, strict=False))

    def removed(self, tier, hashes):
        assert set(hashes) <= self.hashes[tier]
        self.hashes[tier] -= set(hashes)


class RandomWorker:
    """A worker with a small pool, to which all that can happen does, in a seeded order."""

    def __init__(self, seed, seen):
        self.rng = rng = random.Random(seed)
        self.seen = seen
        self.block_size, num_blocks = rng.randint(1, 6), rng.randint(5, 14)
        self.capacity = self.block_size * num_blocks
        self.state_blocks, self.hit_blocks = rng.choice([(0, 1), (0, 1), (1, 1), (2, 3)])
        self.scheduler = scheduler_of(
            num_blocks + self.state_blocks,
            self.block_size,
            max_batch_size=rng.randint(1, 6),
            max_num_tokens=rng.randint(3, 24),
            num_ranks=rng.choice([1, 1, 3]),
            num_drafts=rng.choice([0, 0, 2]),
            acceptance=0.8,
            scheduling=Scheduling(
                prefill_first=rng.random() < 0.3, overlaps_steps=rng.random() < 0.5
            ),
            prefix_caching=True,
            host_blocks=rng.choice([0, 3, 25, 25]),
            state_blocks=self.state_blocks,
            state_interval=self.hit_blocks * self.block_size * bool(self.state_blocks),
        )
        self.pool = self.scheduler.blocks
        self.runner = EmulatedRunner(self.pool.num_blocks, self.block_size, VOCAB_SIZE)
        self.feed, self.index = CacheFeed(self.scheduler), Index()
        self.feed.listeners.append(self.index)
        self.expected, self.pulls, self.loads, self.leases = {}, [], [], []
        self.salt_of_block = {}  # of the sequence that last wrote it

    def run(self):
        rng = self.rng
        for _ in range(20_000):
            if len(self.expected) < NUM_REQUESTS and rng.random() < 0.4:
                self.arrive()
            self.step()
            if self.pulls and rng.random() < 0.5:
                self.end_pull(self.pulls.pop(rng.randrange(len(self.pulls))))
            if self.loads and rng.random() < 0.3:
                self.end_load(self.loads.pop(0))
            if self.leases and rng.random() < 0.3:
                self.pool.give_back(self.leases.pop(rng.randrange(len(self.leases))))
            self.check_blocks()
            is_busy = self.leases or any(rank.num_sequences for rank in self.scheduler.ranks)
            if len(self.expected) == NUM_REQUESTS and not is_busy:
                return
        raise AssertionError("it never became idle")

    def arrive(self):
        """Most prompts begin with part of an earlier prompt and its answer."""
        rng = self.rng
        earlier = rng.choice([[], *list(self.expected.values())[-8:]])
        more = [rng.randrange(VOCAB_SIZE) for _ in range(rng.randint(not earlier, 9))]
        prompt = (earlier[: rng.randint(1, self.capacity)] + more)[: self.capacity - 2]
        kind = rng.choice(["whole", "whole", "inbound", "prefill"])
        max_tokens = 1 if kind == "prefill" else rng.randint(2, self.capacity - len(prompt))
        salt = rng.choices(SALTS, [6, 1, 1])[0]
        sequence = Sequence(
            list(prompt), max_tokens, keeps_blocks=kind == "prefill", cache_salt=salt
        )
        self.expected[sequence] = alone(prompt, max_tokens)
        if kind == "inbound":
            sequence.append(self.expected[sequence][len(prompt)])
            self.scheduler.add_inbound(sequence)
        else:
            self.scheduler.add(sequence)

    def step(self):
        scheduler, before = self.scheduler, self.feed.hashes("GPU")
        known = before | self.feed.hashes("CPU")
        step = scheduler.schedule()
        self.pulls += step.to_pull
        self.loads += step.to_load
        for sequence in step.to_load:
            loaded = sequence.hashes[: sequence.num_computed // self.block_size]
            assert set(loaded) <= known | self.feed.hashes("CPU")
        self.seen["evicted"] += len(before - self.feed.hashes("GPU"))
        self.check_blocks()
        unfinished = [each for each in self.expected if not each.finish_reason]
        if unfinished and self.rng.random() < 0.05:  # while the step runs
            scheduler.cancel(self.rng.choice(unfinished))
            self.seen["cancelled"] += 1
        for sequence in self.compute(step):
            if sequence.keeps_blocks:
                self.leases.append(sequence.blocks)
                sequence.blocks = []
                self.seen["leased"] += 1
        for _ in range(step.gain - 1):
            self.compute(step.next_draft())

    def compute(self, step):
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            self.note_write(sequence, chunk)
        return self.scheduler.record(step, self.runner.run(step.chunks))

    def end_pull(self, sequence):
        """Only the blocks that the sequence lacks are written. A failed read spoils them."""
        outcome = self.rng.choice(["arrived", "arrived", "failed", "stuck"])
        lacking = sequence.tokens[sequence.num_computed : -1]
        if lacking:
            written = lacking if outcome == "arrived" else [0] * len(lacking)
            chunk = Chunk(written, sequence.num_computed, sequence.blocks, None)
            self.note_write(sequence, chunk)
            self.runner.run([chunk])
        self.seen[f"{outcome} after a hit"] += bool(sequence.num_computed)
        if outcome == "stuck":  # the overdue read keeps the blocks, as a lease does
            self.leases.append(sequence.blocks)
            sequence.blocks = []
        self.scheduler.end_pull(sequence, arrived=outcome == "arrived")

    def end_load(self, sequence):
        start = sequence.num_published * self.block_size
        chunk = Chunk(sequence.tokens[start : sequence.num_computed], start, sequence.blocks, None)
        self.note_write(sequence, chunk)
        self.runner.run([chunk])
        self.seen["loaded with state" if self.state_blocks else "loaded"] += 1
        self.scheduler.end_load(sequence)

    def note_write(self, sequence, chunk):
        """Nothing shared is written to, and nothing of another salt is read."""
        size = self.block_size
        first, last = chunk.start // size, (chunk.start + len(chunk.token_ids) - 1) // size
        assert last + self.state_blocks < len(chunk.blocks)
        written = chunk.blocks[first : last + 1]
        assert not self.published() & set(written)
        assert {self.salt_of_block[each] for each in chunk.blocks[:first]} <= {sequence.cache_salt}
        self.salt_of_block |= dict.fromkeys(written, sequence.cache_salt)

    def published(self):
        return {block for rank in self.pool.ranks for block in rank.published.values()}

    def check_blocks(self):
        """The holders are counted from outside the allocator."""
        tables = [sequence.blocks for sequence in self.expected] + self.leases
        holders = Counter(block for table in tables for block in table)
        published = self.published()
        shared = {block for block, count in holders.items() if count > 1}
        assert shared <= published
        assert self.pool.num_cached == len(published - set(holders))
        assert self.pool.num_free + len(holders) == self.pool.num_blocks
        assert self.index.hashes == {tier: self.feed.hashes(tier) for tier in TIERS}
        for rank in self.pool.ranks:
            assert len(rank.host.hashes) <= rank.host.num_blocks
            for kept in (rank.published, rank.host.hashes):
                assert all(self.index.parents.get(each, each) in kept for each in kept)
        for rank in self.scheduler.ranks:
            assert rank.num_admitted <= rank.max_batch_size
        self.seen["shared"] += len(shared)


def test_the_blocks_of_both_tiers_add_up_and_every_answer_is_exact():
    seen = Counter()
    for seed in range(60):
        worker = RandomWorker(seed, seen)
        worker.run()
        assert worker.pool.num_free == worker.pool.num_blocks, seed
        for sequence, tokens in worker.expected.items():
            cut = len(sequence.tokens) if sequence.finish_reason == "cancelled" else None
            assert sequence.tokens == tokens[:cut], seed
            assert sequence.num_cached_tokens % (worker.hit_blocks * worker.block_size) == 0
        seen["preempted"] += worker.scheduler.num_preemptions
    events = [
        "shared",
        "evicted",
        "preempted",
        "cancelled",
        "leased",
        "loaded",
        "loaded with state",
    ]
    events += [f"{outcome} after a hit" for outcome in ("arrived", "failed", "stuck")]
    assert min(seen[event] for event in events) >= 20, seen


def serve(scheduler, prompt, max_tokens=1, salt=None):
    sequence = Sequence(list(prompt), max_tokens, cache_salt=salt)
    scheduler.add(sequence)
    while not sequence.finish_reason:
        step = scheduler.schedule()
        scheduler.record(step, [7])
        for loading in step.to_load:
            scheduler.end_load(loading)
    return sequence


def caching(num_blocks=20, num_ranks=1, **engine):
    return scheduler_of(num_blocks, 4, 4, 64, num_ranks, prefix_caching=True, **engine)


@pytest.mark.parametrize(("length", "num_cached"), [(3, 0), (4, 0), (5, 4), (12, 8), (13, 12)])
def test_a_repeated_prompt_reuses_whole_blocks_and_computes_its_last_token(length, num_cached):
    scheduler = caching()
    assert serve(scheduler, range(length)).num_cached_tokens == 0
    assert serve(scheduler, range(length)).num_cached_tokens == num_cached


def test_a_next_turn_reuses_the_answer_too():
    scheduler = caching()
    first = serve(scheduler, range(6), max_tokens=7)
    assert serve(scheduler, [*first.tokens, 1, 2]).num_cached_tokens == 12


def test_without_caching_nothing_is_kept():
    scheduler = scheduler_of(20, 4, 4, 64)
    assert [serve(scheduler, range(13)).num_cached_tokens for _ in range(2)] == [0, 0]
    assert scheduler.blocks.num_cached == 0


def test_the_prefix_that_was_used_longest_ago_goes_first_and_from_its_end():
    scheduler, old, newer = caching(num_blocks=7), [1] * 13, [2] * 13
    for prompt in (newer, old, newer, [3] * 5):
        serve(scheduler, prompt)
    [rank] = scheduler.ranks
    assert [rank.count_hits(Sequence(prompt, 1))[0] for prompt in (old, newer)] == [2, 3]


def test_host_memory_gives_what_the_pool_has_lost_and_itself_loses_the_oldest_tail():
    scheduler = caching(num_blocks=6, host_blocks=7)
    hits = [serve(scheduler, [token] * 13) for token in (1, 2, 1, 3, 2)]
    assert [(each.num_cached_tokens, each.num_host_tokens) for each in hits] == [
        (0, 0),
        (0, 0),
        (12, 4),
        (0, 0),
        (4, 4),
    ]


def test_a_hit_ends_at_a_saved_state():
    scheduler = caching(state_blocks=2, state_interval=12)
    serve(scheduler, range(30))
    assert [serve(scheduler, range(n)).num_cached_tokens for n in (12, 13, 24, 30)] == [
        0,
        12,
        12,
        24,
    ]


def test_states_limit_the_batch():
    scheduler = caching(num_blocks=11, state_blocks=3)
    for token in range(4):
        scheduler.add(Sequence([token] * 3, 9))
    assert len(scheduler.schedule().chunks) == 2


def test_a_prompt_goes_to_the_rank_that_has_its_prefix():
    scheduler = caching(num_ranks=3)
    sequences = [Sequence([rank] * 9, 1) for rank in range(3)]
    for sequence in sequences:
        scheduler.add(sequence)
    scheduler.record(scheduler.schedule(), [7, 7, 7])
    again = [serve(scheduler, [rank] * 9) for rank in (2, 1, 0)]
    assert [(each.rank, each.num_cached_tokens) for each in again] == [(2, 8), (1, 8), (0, 8)]


def test_two_salts_never_hit_each_others_blocks():
    scheduler, salts = caching(), [*SALTS, "a\0", "\ud800"]
    for num_cached in (0, 8):
        hits = [serve(scheduler, range(9), salt=salt).num_cached_tokens for salt in salts]
        assert hits == [num_cached] * len(salts)


def test_a_block_is_named_by_all_the_tokens_before_it():
    ours, theirs = block_hashes([1, 2, 3, 4, 5], 2), block_hashes([0, 2, 3, 4], 2)
    assert len({*ours, *theirs}) == 4
