"""One request to one worker: its chunks, its failures, and what they say of the worker's speed."""

import asyncio
import time
from types import TracebackType
from typing import NamedTuple, Self

from router.workers.handle import WorkerHandle
from router.workers.pool_speed import PoolSpeed
from splitserve.errors import Unavailable
from splitserve.runtime.dynamo_adapter import Body

_ABORTS = ("cancelled", "abort", "timeout")
_NOT_FINISHED = ("not_finished", "unknown")


class PromptWork(NamedTuple):
    """A prompt that a worker is to compute, as far as the dispatcher knows its cache."""

    num_tokens: int = 0
    num_cached: int = 0  # before those
    num_on_host: int = 0  # of the cached ones


NO_PROMPT = PromptWork()


class WorkerCall:
    """A context for one request to a worker. Leaving it stops the request.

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
        self._speed = speed  # None without step costs or the books, and then nothing is timed
        self._call = worker.client.call(worker.instance_id, request)
        self._deadline = asyncio.timeout(None)
        self._prompt, self._held = prompt, held
        self._is_prefilling = speed is not None and not held
        self._is_decoding = self._has_ended = False

    async def __aenter__(self) -> Self:
        self._worker.deadlines.add(await self._deadline.__aenter__())
        if self._is_prefilling:
            self._worker.prefill_timer.add(time.monotonic(), self._prompt.num_tokens)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        worker = self._worker
        if self._is_prefilling:
            worker.prefill_timer.remove(self._prompt.num_tokens)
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
            worker.avoid()
            raise type(error)(f"worker {worker.name} failed: {error}") from error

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
        """A prefill worker has computed the prompt, which is still in its books."""
        worker, (num_tokens, num_cached, num_on_host) = self._worker, self._prompt
        if self._speed:
            now_s, queued = time.monotonic(), worker.load.queued_tokens
            worker.prefill_timer.finish(
                self._speed, now_s, num_tokens, queued, worker.host_lag_ms, num_cached, num_on_host
            )

    def note_tokens(self, num_tokens: int, *, is_last: bool) -> None:
        """A generating worker has sent these."""
        if (speed := self._speed) is None:
            return
        timer = self._worker.decode_timer
        self._held += num_tokens
        if not self._is_decoding:
            self._is_decoding, now_s, prompt = True, time.monotonic(), self._prompt
            queued = self._worker.load.queued_tokens
            timer.join(speed, now_s, self._held, prompt.num_tokens, queued, prompt.num_cached)
            if timer.followed is None:
                timer.follow(self, now_s, is_mid_step=not prompt.num_tokens)
            return
        timer.context += num_tokens
        if timer.followed is self:
            num_own = len(self._worker.deadlines)
            scale = speed.num_instances * max(self._worker.load.in_flight / max(num_own, 1), 1)
            timer.advance(speed, time.monotonic(), num_tokens, scale, is_last=is_last)
        elif timer.followed is None:
            timer.follow(self, time.monotonic(), is_mid_step=False)
