"""The engine loop: schedule, run, record, and tell each request's owner."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.config.deployment import WorkerGroup
from splitserve.engine.ranks import WorkerScheduler
from splitserve.engine.runner import Chunk
from splitserve.engine.sequence import FinishReason, Sequence
from splitserve.engine.step import Step
from splitserve.engine.stepper import Stepper
from splitserve.policy.step_costs import StepWork


class Delivery(NamedTuple):
    token_ids: list[int]
    finish_reason: FinishReason | None
    # With a first token that was computed here: how long its prompt waited, and then took.
    times_ms: tuple[float, float] | None
    num_cached: int  # with the same token: how much of the prompt was not computed


@dataclass(eq=False, slots=True)
class Stream:
    """A sequence in the engine, and where its tokens go."""

    sequence: Sequence
    deliver: Callable[[Delivery], None]
    num_delivered: int  # of `sequence.tokens`, the prompt included
    finished: asyncio.Event
    # Called once an inbound sequence has blocks. The callee must end with `Engine.end_pull`.
    on_blocks: Callable[[], object] | None = None
    added_at: float = field(default_factory=time.monotonic)
    first_run_at: float | None = None  # until the first token has been delivered


class Engine:
    def __init__(self, stepper: Stepper, group: WorkerGroup) -> None:
        settings = group.engine
        self.scheduler = WorkerScheduler(group)
        self.allocator = self.scheduler.blocks
        self.stepper = stepper
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.host_cached_tokens = 0
        self.prefill_tokens = 0
        self.generated_tokens = 0
        self.step_s = 0.0
        self._stream_interval = settings.stream_interval
        self._block_size = settings.block_size
        self._streams: dict[Sequence, Stream] = {}
        self._wake = asyncio.Event()

    def add(
        self,
        sequence: Sequence,
        deliver: Callable[[Delivery], None],
        on_blocks: Callable[[], object] | None = None,
    ) -> Stream:
        """With `on_blocks`, the sequence is inbound. The caller must end with `remove`."""
        num_prompt = len(sequence.tokens) - sequence.num_generated
        stream = Stream(sequence, deliver, num_prompt, asyncio.Event(), on_blocks)
        self._streams[sequence] = stream
        (self.scheduler.add_inbound if on_blocks else self.scheduler.add)(sequence)
        self._wake.set()
        return stream

    def remove(self, stream: Stream) -> None:
        """Forget a stream, cancelling its sequence if that has not finished."""
        del self._streams[stream.sequence]
        stream.on_blocks = None  # it refers to the stream, and the cycle would outlive the request
        self.scheduler.cancel(stream.sequence)
        self._wake.set()

    def end_pull(self, stream: Stream, *, arrived: bool) -> None:
        self.scheduler.end_pull(stream.sequence, arrived=arrived)
        if not stream.sequence.finish_reason:
            self._flush(stream)  # Dynamo's contract: decode repeats the first token
        self._wake.set()

    def free(self, blocks: list[int]) -> None:
        """Take back blocks that outlived their sequence."""
        self.allocator.give_back(blocks)
        self._wake.set()

    async def run(self) -> None:
        was_idle = True
        while True:
            self._wake.clear()
            step = self.scheduler.schedule()
            for sequence in step.to_pull:
                on_blocks = self._streams[sequence].on_blocks
                assert on_blocks
                on_blocks()
            for sequence in step.to_load:
                self._load(sequence)
            if not step.chunks:
                was_idle = True
                await self._wake.wait()
                continue
            started, work = time.monotonic(), step.work()
            for sequence in step.prefilling:
                stream = self._streams[sequence]
                if stream.first_run_at is None and not sequence.num_generated:
                    stream.first_run_at = started
                    self.prompt_tokens += len(sequence.tokens)
                    self.cached_tokens += sequence.num_cached_tokens
                    self.host_cached_tokens += sequence.num_host_tokens
            tokens = await self.stepper.run(step.chunks, work, was_idle)
            was_idle = False
            self._count(work, time.monotonic() - started, len(tokens))
            advanced = self.scheduler.record(step, tokens)
            self._keep_drafts(step)
            # Answers that end go first, since a delay counts in TPOT only on the last chunk.
            for sequence in sorted(advanced, key=lambda each: not each.finish_reason):
                stream = self._streams[sequence]
                num_fresh = len(sequence.tokens) - stream.num_delivered
                if (
                    sequence.finish_reason
                    or sequence.num_generated == 1
                    or sequence.num_generated % self._stream_interval < num_fresh
                ):
                    self._flush(stream)

    def _load(self, sequence: Sequence) -> None:
        start = sequence.num_published * self._block_size
        chunk = Chunk(sequence.tokens[start : sequence.num_computed], start, sequence.blocks, None)
        left_s = self.stepper.load(sequence.rank, chunk)
        asyncio.get_running_loop().call_later(left_s, self._end_load, sequence)

    def _end_load(self, sequence: Sequence) -> None:
        self.scheduler.end_load(sequence)
        self._wake.set()

    def _keep_drafts(self, step: Step) -> None:
        for _ in range(step.gain - 1):
            draft = step.next_draft()
            self.generated_tokens += len(draft.chunks)
            self.scheduler.record(draft, self.stepper.run_drafts(draft.chunks))

    def _flush(self, stream: Stream) -> None:
        sequence = stream.sequence
        fresh = list(sequence.tokens[stream.num_delivered :])
        stream.num_delivered = len(sequence.tokens)
        began, stream.first_run_at = stream.first_run_at, None
        times_ms, num_cached = None, 0
        if began is not None:
            times_ms = ((began - stream.added_at) * 1000, (time.monotonic() - began) * 1000)
            num_cached = sequence.num_cached_tokens
        stream.deliver(Delivery(fresh, sequence.finish_reason, times_ms, num_cached))
        if sequence.finish_reason:
            stream.finished.set()

    def _count(self, work: StepWork, step_s: float, num_sampled: int) -> None:
        self.prefill_tokens += work.num_prefill_tokens
        self.generated_tokens += num_sampled
        self.step_s += step_s
