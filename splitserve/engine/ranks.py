"""A worker's scheduler and KV pool, made of one of each for every attention-dp rank. Pure."""

from splitserve.config.deployment import WorkerGroup
from splitserve.engine.blocks import BlockAllocator
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence
from splitserve.engine.step import Step
from splitserve.policy.speculation import step_gain

# How many more sequences than another a rank may have, and still get a prompt that it has cached.
CACHE_AFFINITY = 4


class WorkerBlocks:
    """Each rank allocates from its own range of the worker's block numbers."""

    def __init__(self, group: WorkerGroup) -> None:
        rank = group.rank_engine
        self.ranks = [
            BlockAllocator(
                rank.num_blocks, rank.block_size, index * rank.num_blocks, rank.host_blocks
            )
            for index in range(group.pool.attention_dp)
        ]
        self.num_blocks = len(self.ranks) * rank.num_blocks
        self.num_host_blocks = len(self.ranks) * rank.host_blocks

    @property
    def num_free(self) -> int:
        return sum(rank.num_free for rank in self.ranks)

    @property
    def num_cached(self) -> int:
        return sum(rank.num_cached for rank in self.ranks)

    @property
    def num_on_host(self) -> int:
        return sum(len(rank.host.hashes) for rank in self.ranks)

    def give_back(self, blocks: list[int]) -> None:
        """`blocks` are all those of one sequence, in its order."""
        if blocks:
            self.ranks[blocks[0] // self.ranks[0].num_blocks].give_back(blocks)


class WorkerScheduler:
    """A sequence stays on the rank that had the fewest when it came. All ranks step together.

    Each rank has its own cache. It counts as having `CACHE_AFFINITY` fewer sequences, times the
    share of the newcomer's blocks that it has in either tier.
    """

    def __init__(self, group: WorkerGroup) -> None:
        rank = group.rank_engine
        self.blocks = WorkerBlocks(group)
        self.ranks = [Scheduler(blocks, rank) for blocks in self.blocks.ranks]
        self.num_steps = 0
        self._tokens_per_step = rank.tokens_per_step

    @property
    def num_queued(self) -> int:
        return sum(rank.num_queued for rank in self.ranks)

    @property
    def num_preemptions(self) -> int:
        return sum(rank.num_preemptions for rank in self.ranks)

    @property
    def pulling(self) -> set[Sequence]:
        return {sequence for rank in self.ranks for sequence in rank.pulling}

    def add(self, sequence: Sequence) -> None:
        self._place(sequence).add(sequence)

    def add_inbound(self, sequence: Sequence) -> None:
        self._place(sequence).add_inbound(sequence)

    def end_pull(self, sequence: Sequence, *, arrived: bool) -> None:
        self.ranks[sequence.rank].end_pull(sequence, arrived=arrived)

    def end_load(self, sequence: Sequence) -> None:
        self.ranks[sequence.rank].end_load(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self.ranks[sequence.rank].cancel(sequence)

    def schedule(self) -> Step:
        """A step with no chunks means that nothing can run until something else changes."""
        step = Step(gain=step_gain(self.num_steps, self._tokens_per_step))
        while True:
            has_changed = False
            for rank in self.ranks:
                num_preemptions = rank.num_preemptions
                rank.schedule(step)
                has_changed |= rank.notice_handoffs() or rank.num_preemptions > num_preemptions
            if step.chunks or not has_changed:
                self.num_steps += bool(step.chunks)
                return step

    def record(self, step: Step, tokens: list[int]) -> list[Sequence]:
        """Take a step's sampled tokens, and return the sequences that gained one."""
        advanced = step.advance(tokens)
        for sequence in step.prefilling:
            self.ranks[sequence.rank].publish(sequence)
        for sequence in advanced:
            if sequence.finish_reason:
                self.ranks[sequence.rank].retire(sequence)
        return advanced

    def _place(self, sequence: Sequence) -> Scheduler:
        if len(self.ranks) > 1:
            num_blocks = self.blocks.ranks[0].blocks_for(len(sequence.tokens))
            costs = [
                rank.num_sequences * num_blocks - CACHE_AFFINITY * max(rank.count_hits(sequence))
                for rank in self.ranks
            ]
            sequence.rank = costs.index(min(costs))
        return self.ranks[sequence.rank]
