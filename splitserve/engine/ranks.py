"""A worker's scheduler and KV pool, made of one of each for every attention-dp rank. Pure."""

from splitserve.config.deployment import WorkerGroup
from splitserve.engine.blocks import BlockAllocator
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence
from splitserve.engine.step import Step
from splitserve.policy.speculation import step_gain


class WorkerBlocks:
    """Each rank allocates from its own range of the worker's block numbers."""

    def __init__(self, group: WorkerGroup) -> None:
        rank = group.rank_engine
        self.ranks = [
            BlockAllocator(rank.num_blocks, rank.block_size, index * rank.num_blocks)
            for index in range(group.pool.attention_dp)
        ]
        self.num_blocks = len(self.ranks) * rank.num_blocks

    @property
    def num_free(self) -> int:
        return sum(rank.num_free for rank in self.ranks)

    def give_back(self, blocks: list[int]) -> None:
        for block in blocks:
            self.ranks[block // self.ranks[0].num_blocks].give_back((block,))


class WorkerScheduler:
    """A sequence stays on the rank that had the fewest when it came. All ranks step together."""

    def __init__(self, group: WorkerGroup) -> None:
        rank = group.rank_engine
        self.blocks = WorkerBlocks(group)
        self.ranks = [
            Scheduler(
                blocks, rank.max_batch_size, rank.max_num_tokens, rank.num_drafts, rank.scheduling
            )
            for blocks in self.blocks.ranks
        ]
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
        for sequence in advanced:
            if sequence.finish_reason:
                self.ranks[sequence.rank].retire(sequence)
        return advanced

    def _place(self, sequence: Sequence) -> Scheduler:
        counts = [rank.num_sequences for rank in self.ranks]
        sequence.rank = counts.index(min(counts))
        return self.ranks[sequence.rank]
