"""One request to one worker: its chunks, its failures, and its share of the worker's load."""

import asyncio
import time
from types import TracebackType
from typing import Self

from router.workers.handle import WorkerHandle
from router.workers.load import NO_PROMPT, PromptWork
from router.workers.pool_speed import PoolSpeed
from splitserve.errors import Unavailable
from splitserve.runtime.dynamo_adapter import Body

# How long a worker that failed a request is passed over, if any other will do.
_AVOID_S = 1.0
_ABORTS = ("cancelled", "abort", "timeout")
_NOT_FINISHED = ("not_finished", "unknown")


class WorkerCall:
    """A context in which one request counts toward a worker's load. Leaving it stops the request.

    Every way in which the worker can fail is raised as `Unavailable`.
    """

    def __init__(
        self,
        worker: WorkerHandle,
        speed: PoolSpeed | None,
        request: Body,
        prompt: PromptWork = NO_PROMPT,
        held: int = 0,
    ) -> None:
        self._worker = worker
        self._speed = speed  # None without step costs, and then nothing is timed
        self._call = worker.client.call(worker.instance_id, request)
        self._deadline = asyncio.timeout(None)
        self._prompt, self._held = prompt, held
        self._is_decoding = self._has_ended = False

    async def __aenter__(self) -> Self:
        self._worker.deadlines.add(await self._deadline.__aenter__())
        load = self._worker.own
        if not load.in_flight:
            self._worker.prefill_timer.start(time.monotonic())
        if self._prompt.num_tokens:
            load.queued += self._prompt.num_tokens
            self._worker.prompts.add(self._prompt.work_ms, 1000 * time.monotonic())
        load.held += self._held
        load.in_flight += 1
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        worker, load = self._worker, self._worker.own
        self._dequeue()
        load.held -= self._held
        load.in_flight -= 1
        if self._is_decoding:
            worker.decode_timer.leave(self, time.monotonic(), self._held)
        worker.deadlines.discard(self._deadline)
        if not self._has_ended:
            self._call.stop()
        try:
            await self._deadline.__aexit__(kind, error, traceback)
        except TimeoutError:
            error = Unavailable("it has gone silent")
        if isinstance(error, Unavailable):
            worker.avoid_until = time.monotonic() + _AVOID_S
            raise type(error)(f"worker {worker.instance_id:x} failed: {error}") from error

    async def next_chunk(self) -> tuple[Body, str | None]:
        """A chunk, and why it is the last if it is."""
        chunk = await self._call.next()
        if chunk is None:
            raise Unavailable("its stream ended early")
        reason = chunk.get("finish_reason")
        if reason is None or reason in _NOT_FINISHED:
            return chunk, None
        if isinstance(reason, dict):  # TensorRT-LLM's form
            raise Unavailable(f"its engine failed: {reason.get('error')}")
        if reason.startswith("error"):  # vLLM's: "error", or "error: why"
            raise Unavailable(f"its engine failed: {reason.removeprefix('error: ')}")
        if reason in _ABORTS:
            raise Unavailable(f"its engine ended the request ({reason})")
        self._has_ended = True
        return chunk, reason

    async def drain(self) -> None:
        while await self._call.next() is not None:
            pass

    def note_prefilled(self) -> None:
        """A prefill worker has computed the prompt."""
        worker, now_s = self._worker, time.monotonic()
        if self._speed:
            worker.prefill_timer.finish(
                self._speed,
                now_s,
                self._prompt.num_tokens,
                worker.own,
                worker.load,
                worker.host_lag_ms,
                self._prompt.num_cached,
            )

    def note_tokens(self, num_tokens: int, *, is_last: bool) -> None:
        """A generating worker has sent these, so the prompt is no longer queued."""
        worker, speed, prompt = self._worker, self._speed, self._prompt
        load, timer = worker.own, worker.decode_timer
        if prompt.num_tokens:
            self._dequeue()
        load.held += num_tokens
        self._held += num_tokens
        if speed is None:
            return
        if not self._is_decoding:
            self._is_decoding, now_s = True, time.monotonic()
            timer.join(
                speed, now_s, self._held, prompt.num_tokens, worker.load.queued, prompt.num_cached
            )
            if timer.followed is None:
                timer.follow(self, now_s, is_mid_step=not prompt.num_tokens)
            return
        timer.context += num_tokens
        if timer.followed is self:
            scale = speed.num_instances * worker.load.in_flight / load.in_flight
            timer.advance(speed, time.monotonic(), num_tokens, scale, is_last=is_last)
        elif timer.followed is None:
            timer.follow(self, time.monotonic(), is_mid_step=False)

    def _dequeue(self) -> None:
        prompt, self._prompt = self._prompt, NO_PROMPT
        if prompt.num_tokens:
            self._worker.own.queued -= prompt.num_tokens
            self._worker.prompts.remove(prompt.work_ms, 1000 * time.monotonic())
