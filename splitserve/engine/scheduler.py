"""Continuous batching: which tokens a step computes, and who holds which blocks. Pure."""

from collections import deque
from dataclasses import dataclass, field

from splitserve.engine.blocks import BlockAllocator
from splitserve.engine.runner import Chunk
from splitserve.engine.sequence import Sequence
from splitserve.policy.step_costs import StepWork


@dataclass(slots=True)
class Step:
    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # one for each of `sequences`
    # Sequences that have just been given blocks for KV that is to be pulled into them.
    to_pull: list[Sequence] = field(default_factory=list)
    num_new_requests: int = 0

    def work(self) -> StepWork:
        prefill_tokens, pairs, decodes, context = 0, 0.0, 0, 0
        for sequence, chunk in zip(self.sequences, self.chunks, strict=True):
            count = len(chunk.token_ids)
            if count == 1 and chunk.sampling is not None and sequence.num_generated:
                decodes += 1
                context += chunk.start + 1
            else:
                prefill_tokens += count
                pairs += count * (chunk.start + count / 2)
        return StepWork(prefill_tokens, pairs, decodes, context, self.num_new_requests)


class Scheduler:
    """A step takes, in this order and while its token budget lasts:

    1. one token of every decoding sequence, oldest first, preempting the newest for blocks;
    2. the next chunk of an unfinished prefill;
    3. unless it preempted: preempted sequences, then inbound hand-offs (which need blocks but
       no budget), then new prompts, stopping at the first that has no room.

    A sequence is admitted with blocks for all its present tokens. Blocks are taken only in
    `schedule`, so those freed while a step runs cannot be reused under it.
    """

    def __init__(self, allocator: BlockAllocator, max_batch_size: int, max_num_tokens: int) -> None:
        self.allocator = allocator
        self.max_num_tokens = max_num_tokens
        # Every decode fits in every step, so none is ever skipped.
        self.max_batch_size = min(max_batch_size, max_num_tokens)
        self.waiting: deque[Sequence] = deque()
        self.preempted: deque[Sequence] = deque()
        self.inbound: deque[Sequence] = deque()
        self.pulling: set[Sequence] = set()
        self.running: dict[Sequence, None] = {}  # an ordered set, oldest first
        self.num_preemptions = 0

    @property
    def num_queued(self) -> int:
        return len(self.waiting) + len(self.preempted) + len(self.inbound)

    @property
    def num_sequences(self) -> int:
        return self.num_queued + len(self.pulling) + len(self.running)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def add_inbound(self, sequence: Sequence) -> None:
        """Add a sequence that has its first token, and whose prompt's KV is on another worker."""
        assert sequence.num_generated == 1 and sequence.finish_reason is None
        self.inbound.append(sequence)

    def end_pull(self, sequence: Sequence, *, arrived: bool) -> None:
        """Nothing writes to the sequence's blocks any more. KV that did not arrive is computed."""
        self.pulling.remove(sequence)
        if sequence.finish_reason:
            self._free(sequence)
        elif arrived:
            sequence.num_computed = len(sequence.tokens) - 1
            self.running[sequence] = None
        else:
            self._free(sequence)
            self.preempted.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if sequence.finish_reason:
            return
        sequence.finish_reason = "cancelled"
        if sequence in self.running:
            del self.running[sequence]
            self._free(sequence)
        elif sequence not in self.pulling:  # a pull keeps its blocks until `end_pull`
            queues = (self.waiting, self.inbound, self.preempted)
            next(queue for queue in queues if sequence in queue).remove(sequence)

    def schedule(self) -> Step:
        step = Step()
        preemptions_before = self.num_preemptions
        block_size = self.allocator.block_size
        prefilling = []
        for sequence in list(self.running):
            if not sequence.blocks:  # preempted for an older one, a moment ago
                break
            if len(sequence.tokens) - sequence.num_computed > 1:
                prefilling.append(sequence)
            elif len(sequence.tokens) <= len(sequence.blocks) * block_size or self._grow(sequence):
                self._take_chunk(step, sequence, 1)
        budget = self.max_num_tokens - len(step.chunks)
        for sequence in prefilling:
            budget -= self._take_chunk(step, sequence, budget)
        if self.num_preemptions == preemptions_before:
            self._admit(step, budget)
        return step

    def record(self, step: Step, tokens: list[int]) -> list[Sequence]:
        """Take a step's sampled tokens, and return the sequences that gained one."""
        sampled = iter(tokens)
        advanced = []
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            token = None if chunk.sampling is None else next(sampled)
            if sequence.finish_reason:  # cancelled while the step ran
                continue
            sequence.num_computed += len(chunk.token_ids)
            if token is None:
                continue
            sequence.append(token)
            advanced.append(sequence)
            if sequence.finish_reason:
                del self.running[sequence]
                if not (sequence.keeps_blocks and sequence.finish_reason == "length"):
                    self._free(sequence)
        return advanced

    def _admit(self, step: Step, budget: int) -> None:
        for queue in (self.preempted, self.inbound, self.waiting):
            while queue:
                num_blocks = self.allocator.blocks_for(len(queue[0].tokens))
                if (
                    num_blocks > self.allocator.num_free
                    or len(self.running) + len(self.pulling) >= self.max_batch_size
                    or (budget == 0 and queue is not self.inbound)
                ):
                    return
                sequence = queue.popleft()
                sequence.blocks = self.allocator.take(num_blocks)
                if queue is self.inbound:
                    self.pulling.add(sequence)
                    step.to_pull.append(sequence)
                else:
                    self.running[sequence] = None
                    budget -= self._take_chunk(step, sequence, budget)

    def _take_chunk(self, step: Step, sequence: Sequence, budget: int) -> int:
        start = sequence.num_computed
        token_ids = sequence.tokens[start : start + budget]
        assert token_ids
        samples = start + len(token_ids) == len(sequence.tokens)
        step.sequences.append(sequence)
        step.chunks.append(
            Chunk(token_ids, start, sequence.blocks, sequence.sampling if samples else None)
        )
        if not sequence.has_run:
            sequence.has_run = True
            step.num_new_requests += 1
        return len(token_ids)

    def _grow(self, sequence: Sequence) -> bool:
        """Give the sequence one more block. False if it was itself preempted instead."""
        while not self.allocator.num_free:
            victim, _ = self.running.popitem()
            self._free(victim)
            victim.num_computed = 0
            self.preempted.appendleft(victim)
            self.num_preemptions += 1
            if victim is sequence:
                return False
        sequence.blocks += self.allocator.take(1)
        return True

    def _free(self, sequence: Sequence) -> None:
        self.allocator.give_back(sequence.blocks)
        sequence.blocks = []
