"""Continuous batching: which tokens a step computes, and who holds which blocks. Pure."""

from collections import deque
from collections.abc import Callable

from splitserve.config.deployment import EngineSettings
from splitserve.engine.blocks import BlockAllocator
from splitserve.engine.sequence import Sequence
from splitserve.engine.step import Step


class Scheduler:
    """A step takes, in this order and while its token budget lasts:

    1. one token of every decoding sequence, oldest first, preempting the newest for blocks;
    2. the next chunk of an unfinished prefill, then the prompts whose loads have ended;
    3. unless it preempted: preempted sequences, then inbound hand-offs (which need blocks but
       no budget), then new prompts, stopping at the first that has no room.

    With `prefill_first`, 2 and 3 come first, and 1 only in a step that they leave empty.

    A sequence is admitted with blocks for all its present tokens. Blocks are taken only in
    `schedule`, so those freed while a step runs cannot be reused under it. A model's state
    takes `state_blocks` more, which are the last of the sequence's and are never published.

    With `prefix_caching`, a sequence is admitted with the published blocks that match its tokens
    but the last, and computes or pulls only the rest. It publishes the whole blocks that it has:

    - at the end of each step that ran a chunk of its prompt;
    - when its pull has been confirmed;
    - when it gives its blocks back, having finished, or being preempted or cancelled. Only then
      are generated tokens published, so that a decode step does no work for the cache.

    If host memory has more of a prompt than the pool, the sequence loads the difference beside the
    steps, and uses no budget until then. With a `state_interval`, a hit ends at a multiple of it.
    """

    def __init__(self, allocator: BlockAllocator, settings: EngineSettings) -> None:
        self._prefix_caching = settings.prefix_caching
        self._state_blocks = settings.state_blocks
        self._blocks_per_hit = settings.state_interval // settings.block_size or 1
        # Told of a sequence whose published blocks are new to the cache from this index on.
        self.on_published: Callable[[Sequence, int], None] | None = None
        self._scheduling = settings.scheduling
        self._tokens_fed = 1 + settings.num_drafts  # by each decode
        self.allocator = allocator
        self.max_num_tokens = settings.max_num_tokens
        # Every decode fits in every step, so none is ever skipped.
        self.max_batch_size = min(settings.max_batch_size, self.max_num_tokens // self._tokens_fed)
        self.waiting: deque[Sequence] = deque()
        self.preempted: deque[Sequence] = deque()
        self.unnoticed: deque[Sequence] = deque()
        self.inbound: deque[Sequence] = deque()
        self.pulling: set[Sequence] = set()
        self.loading: set[Sequence] = set()
        self.loaded: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # an ordered set, oldest first
        self.num_preemptions = 0

    @property
    def num_queued(self) -> int:
        return len(self.waiting) + len(self.preempted) + len(self.inbound) + len(self.unnoticed)

    @property
    def num_admitted(self) -> int:
        return len(self.pulling) + len(self.loading) + len(self.loaded) + len(self.running)

    @property
    def num_sequences(self) -> int:
        return self.num_queued + self.num_admitted

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def add_inbound(self, sequence: Sequence) -> None:
        """Add a sequence that has its first token, and whose prompt's KV is on another worker."""
        assert sequence.num_generated == 1 and sequence.finish_reason is None
        (self.unnoticed if self._scheduling.overlaps_steps else self.inbound).append(sequence)

    def end_pull(self, sequence: Sequence, *, arrived: bool) -> None:
        """Nothing writes to the sequence's blocks any more. KV that did not arrive is computed."""
        self.pulling.remove(sequence)
        if sequence.finish_reason:
            self._free(sequence)
        elif arrived:
            sequence.num_computed, sequence.is_decoding = len(sequence.tokens) - 1, True
            self.running[sequence] = None
            self.publish(sequence)
        else:
            self._free(sequence)
            self.preempted.append(sequence)

    def end_load(self, sequence: Sequence) -> None:
        """Its blocks now hold `num_computed` tokens."""
        self.loading.remove(sequence)
        if sequence.finish_reason:
            self._free(sequence)
        else:
            self.loaded.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if sequence.finish_reason:
            return
        sequence.finish_reason = "cancelled"
        if sequence in self.pulling or sequence in self.loading:
            return  # it keeps its blocks while they are written to
        if sequence in self.running:
            del self.running[sequence]
        else:
            queues = (self.waiting, self.unnoticed, self.inbound, self.preempted, self.loaded)
            next(queue for queue in queues if sequence in queue).remove(sequence)
        self._free(sequence)

    def notice_handoffs(self) -> bool:
        """Let the next `schedule` see the hand-offs that `overlaps_steps` hid, if there are any."""
        were_any = bool(self.unnoticed)
        self.inbound += self.unnoticed
        self.unnoticed.clear()
        return were_any

    def schedule(self, step: Step | None = None) -> Step:
        """Fill a new step, or add this rank's part to a worker's."""
        step = step or Step()
        if self._scheduling.prefill_first:
            num_before = len(step.chunks)
            prefilling = [sequence for sequence in self.running if not sequence.is_decoding]
            self._prefill(step, prefilling, self.max_num_tokens, admits=True)
            if len(step.chunks) > num_before:
                return step
        num_preemptions, num_before = self.num_preemptions, len(step.decoding)
        block_size, prefilling = self.allocator.block_size, []
        for sequence in list(self.running):
            if not sequence.blocks:  # preempted for an older one, a moment ago
                break
            num_tokens = len(sequence.tokens) + step.gain - 1 + self._state_blocks * block_size
            if not sequence.is_decoding:
                prefilling.append(sequence)
            elif num_tokens <= len(sequence.blocks) * block_size or self._grow(
                sequence, num_tokens
            ):
                step.add_chunk(sequence, 1)
                step.decoding.append(sequence)
        if not self._scheduling.prefill_first:
            budget = self.max_num_tokens - (len(step.decoding) - num_before) * self._tokens_fed
            self._prefill(step, prefilling, budget, admits=self.num_preemptions == num_preemptions)
        return step

    def count_hits(self, sequence: Sequence) -> tuple[int, int]:
        """How many of its first blocks the pool could spare it, and how many host memory could.

        Its last token is always computed, for the next.
        """
        if not self._prefix_caching:
            return 0, 0
        size, grid = self.allocator.block_size, self._blocks_per_hit
        hashes = sequence.hash_blocks((len(sequence.tokens) - 1) // size, size)
        in_pool, on_host = self.allocator.count(hashes), self.allocator.host.count(hashes)
        return in_pool - in_pool % grid, on_host - on_host % grid

    def publish(self, sequence: Sequence) -> None:
        size = self.allocator.block_size
        start, end = sequence.num_published, sequence.num_computed // size
        if self._prefix_caching and start < end:
            hashes = sequence.hash_blocks(end, size)
            first_new = self.allocator.publish(sequence.blocks, hashes, start, end)
            sequence.num_published = end
            if self.on_published and first_new < end:
                self.on_published(sequence, first_new)

    def retire(self, sequence: Sequence) -> None:
        """A running sequence has sampled its last token."""
        del self.running[sequence]
        if not (sequence.keeps_blocks and sequence.finish_reason == "length"):
            self._free(sequence)

    def _prefill(self, step: Step, unfinished: list[Sequence], budget: int, admits: bool) -> None:
        num_before = budget
        for sequence in unfinished:
            budget -= step.add_prefill(sequence, budget)
        while self.loaded and budget:
            budget -= self._start(step, self.loaded.popleft(), budget)
        if admits:
            budget = self._admit(step, budget)
        step.most_rank_tokens = max(step.most_rank_tokens, num_before - budget)

    def _admit(self, step: Step, budget: int) -> int:
        """Return the budget that is left."""
        for queue in (self.preempted, self.inbound, self.waiting):
            while queue:
                if (
                    self.num_admitted >= self.max_batch_size
                    or (budget == 0 and queue is not self.inbound)
                    or not self._allocate(queue[0], may_load=queue is not self.inbound)
                ):
                    return budget
                sequence = queue.popleft()
                if queue is self.inbound:
                    self.pulling.add(sequence)
                    step.to_pull.append(sequence)
                elif sequence.num_computed > sequence.num_published * self.allocator.block_size:
                    self.loading.add(sequence)
                    step.to_load.append(sequence)
                else:
                    budget -= self._start(step, sequence, budget)
        return budget

    def _start(self, step: Step, sequence: Sequence, budget: int) -> int:
        self.running[sequence] = None
        return step.add_prefill(sequence, budget)

    def _allocate(self, sequence: Sequence, *, may_load: bool) -> bool:
        """Give the sequence blocks for all its tokens and its state, if there are enough."""
        allocator, (in_pool, on_host) = self.allocator, self.count_hits(sequence)
        num_lacking = allocator.blocks_for(len(sequence.tokens)) + self._state_blocks - in_pool
        matched = sequence.hashes[:in_pool]
        if num_lacking > allocator.num_free_beside(matched):
            return False
        sequence.blocks = allocator.hold(matched) + allocator.take(num_lacking)
        num_to_load = max(on_host - in_pool, 0) if may_load else 0
        sequence.num_published = in_pool
        sequence.num_computed = (in_pool + num_to_load) * allocator.block_size
        if not (sequence.has_run or sequence.num_generated):
            sequence.num_cached_tokens = sequence.num_computed
            sequence.num_host_tokens = num_to_load * allocator.block_size
        return True

    def _grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Give the sequence blocks that could hold so many tokens. False if it was preempted."""
        num_blocks = self.allocator.blocks_for(num_tokens) - len(sequence.blocks)
        while self.allocator.num_free < num_blocks:
            victim, _ = self.running.popitem()
            self._free(victim)
            victim.is_decoding = False
            self.preempted.appendleft(victim)
            self.num_preemptions += 1
            if victim is sequence:
                return False
        sequence.blocks += self.allocator.take(num_blocks)
        return True

    def _free(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self.allocator.give_back(sequence.blocks)
        sequence.blocks, sequence.num_computed, sequence.num_published = [], 0, 0
