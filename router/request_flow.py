"""One request from top to bottom: check, queue, prefill, decode, relay.

When a worker fails, the rest of the answer is requested again from prefill on.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from msgspec import structs

from router.answer import Answer
from router.dispatch.client import Place
from router.dispatch.messages import Decision, Prompt
from router.retries import Retries
from router.state import RouterState
from router.workers.call import NO_PROMPT, PromptWork, WorkerCall
from router.workers.handle import WorkerHandle
from router.workers.registry import NoWorkers
from splitserve.errors import BadInput, Overloaded, RunFailed, Unavailable
from splitserve.policy.books import GENERATING, PREFILL
from splitserve.runtime.dynamo_adapter import Body, Send, Unreachable
from splitserve.runtime.requests import fresh_seed, read_request

_UUID_LENGTH = 36

_log = logging.getLogger(__name__)


async def serve_request(state: RouterState, body: Body, send: Send) -> None:
    try:
        answer = _check(state, body, send)
    except BadInput:
        state.counters.refusals["invalid"] += 1
        raise
    state.counters.arrive(answer)
    prompt = Prompt(answer.num_prompt_tokens, body.get("tenant", ""), body.get("priority", 0))
    prompt = await state.prefixes.look_up(body, prompt)
    is_admitted = _is_of_idle_batch(state, body.get("request_id", "")) or bool(
        body.get("num_answered")
    )
    state.in_flight += 1
    refusal = None
    try:
        await RequestFlow(state, answer, prompt, is_admitted=is_admitted).run()
    except (Overloaded, Unavailable, RunFailed) as error:
        refusal = error.reason if isinstance(error, Overloaded) else "unavailable"
        raise
    finally:
        state.in_flight -= 1
        state.counters.end(answer, refusal, state.deployment.bounds)


def _check(state: RouterState, body: Body, send: Send) -> Answer:
    request = read_request(body)
    request.check_options(state.handoff.options)
    max_tokens = request.max_tokens(state.max_seq_len)
    request.check_min_tokens(max_tokens)
    if state.handoff.is_deterministic and request.sampling_options.get("seed") is None:
        body["sampling_options"] = request.sampling_options | {"seed": fresh_seed()}
    return Answer(body, max_tokens, send)


def _is_of_idle_batch(state: RouterState, request_id: str) -> bool:
    """An idle deployment refuses nothing, so it takes every prompt of a batch."""
    batch_id = request_id[:_UUID_LENGTH]  # Dynamo adds "-0", "-1" and so on
    if not state.in_flight:
        state.idle_arrival = batch_id
    return batch_id != request_id and batch_id == state.idle_arrival


def _refusal(state: RouterState, reason: str) -> Overloaded:
    deployment = state.deployment
    if reason == "queue_full" or deployment.bounds is None:
        return Overloaded(
            reason, f"the queue is full, with {deployment.max_queued:,} for each worker"
        )
    ttft, tpot = f"{deployment.bounds.ttft_ms:,g} ms", f"{deployment.bounds.tpot_ms:,g} ms"
    if reason == "tpot":
        return Overloaded(
            reason, f"no worker has room for another answer within the TPOT bound of {tpot}"
        )
    return Overloaded(
        reason, f"no worker could compute this prompt within the TTFT bound of {ttft}"
    )


class RequestFlow:
    """A request's turns in the queue, and its calls to workers."""

    _place: Place  # of this attempt

    def __init__(
        self, state: RouterState, answer: Answer, asked: Prompt, *, is_admitted: bool
    ) -> None:
        self._state = state
        self._handoff = state.handoff
        self._answer = answer
        self._asked = asked
        self._is_admitted = is_admitted
        self._prompt = NO_PROMPT  # of this attempt
        self._is_handing_off = False  # from the prefill call until decode's first chunk
        self._failed_id: int | None = None  # of the decode worker that failed the last hand-off

    async def run(self) -> None:
        if not self._handoff.needs_decode_call:
            await self._attempt_until_finished()
            return
        task = self._state.background.start(self._attempt_until_finished())
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            self._answer.is_abandoned = True
            if not self._is_handing_off:  # otherwise it ends once decode has fetched the KV
                task.cancel()
            with contextlib.suppress(BadInput, Overloaded, Unavailable, RunFailed):
                await asyncio.shield(task)
            raise

    async def _attempt_until_finished(self) -> None:
        answer, state, retries = self._answer, self._state, None
        answer.check_movable(self._handoff.unmovable_options, "its router failed")
        while not (answer.is_finished or answer.is_abandoned):
            num_before = len(answer)
            try:
                await self._attempt()
            except Unavailable as error:
                if isinstance(error, NoWorkers) or state.deployment.benchmark:
                    raise
                answer.check_movable(self._handoff.unmovable_options, error)
                if retries is None or len(answer) > num_before + 1:
                    retries = Retries(time.monotonic() + state.deployment.deadlines.vacancy_s)
                pause_s = retries.pause_s(
                    time.monotonic(), has_run=not self._handoff.never_ran(error)
                )
                if pause_s is None:
                    raise
                state.counters.migrations += 1
                _log.warning("moving a request after %d tokens: %s", len(answer), error)
                await asyncio.sleep(pause_s)

    async def _attempt(self) -> None:
        """Wait for a worker to compute the prompt, in either pool, and see the request through."""
        state, handoff, answer = self._state, self._handoff, self._answer
        await state.workers.wait_for_decode_workers()
        if state.has_prefill_pool and not state.workers.prefill_workers():
            if state.deployment.benchmark:
                layout = state.deployment.layout
                raise RunFailed(
                    f"no prefill worker is left, and a benchmark measures only {layout}"
                )
            if not handoff.decode_can_prefill:
                await state.workers.wait_for_prefill_workers()
        asked = structs.replace(self._asked, num_tokens=answer.num_context)
        is_local = handoff.decode_can_prefill and not handoff.can_split(answer.num_left)
        with state.queue.place(asked, is_admitted=self._is_admitted, is_local=is_local) as place:
            self._place, decision = place, await place.prompt_worker()
            if decision.refusal:
                raise _refusal(state, decision.refusal)
            self._is_admitted, worker = True, self._worker_of(decision)
            num_cached = decision.num_cached
            self._prompt = PromptWork(
                asked.num_tokens - num_cached, num_cached, decision.num_on_host
            )
            if state.workers.only_prefills(worker):
                await self._split(worker, answer.remaining_request())
            else:
                state.counters.local_prefills += state.has_prefill_pool
                await self._decode(worker, handoff.local_request(answer.remaining_request()))
            place.answer_tokens = len(answer) * answer.is_finished

    def _worker_of(self, decision: Decision) -> WorkerHandle:
        """Routers hear of a worker's coming and going at slightly different times."""
        if worker := decision.worker and self._state.workers.named(decision.worker):
            return worker
        raise Unreachable("the dispatcher has no worker that this router knows")

    @contextlib.asynccontextmanager
    async def _call(
        self, worker: WorkerHandle, pool: int, request: Body
    ) -> AsyncIterator[WorkerCall]:
        is_prompt = pool == PREFILL or not self._is_handing_off
        held = self._answer.num_context if pool == GENERATING else 0
        prompt, speed = self._prompt if is_prompt else NO_PROMPT, self._state.speed(pool)
        try:
            async with WorkerCall(worker, speed, request, prompt, held) as call:
                yield call
        except Unavailable:
            self._place.failed(worker.name)
            raise

    async def _split(self, prefill: WorkerHandle, body: Body) -> None:
        """The router owns the hand-off until a decode worker has it, and else gives it back."""
        state, answer, num_before = self._state, self._answer, len(self._answer)
        request = self._handoff.prefill_request(body, prefill.instance_id)
        decode = functools.partial(self._hand_off, body, num_before)
        self._is_handing_off, self._failed_id = True, None
        try:
            if self._handoff.is_concurrent:
                await self._prefill_beside(prefill, request, decode)
            else:
                disaggregated_params = await self._prefill(prefill, request)
                if not answer.is_finished:
                    await decode(disaggregated_params)
        finally:
            self._is_handing_off = False
            may_be_unclaimed = not answer.is_finished and len(answer) <= num_before + 1
            if may_be_unclaimed and (release := self._handoff.release(request, self._failed_id)):
                state.workers.release(prefill, release)

    async def _prefill(self, worker: WorkerHandle, request: Body) -> object:
        """Run the prompt, and return what decode needs in order to fetch its KV."""
        answer, handoff, disaggregated_params = self._answer, self._handoff, None
        async with self._call(worker, PREFILL, request) as call:
            while disaggregated_params is None and not answer.is_finished:
                chunk, finish_reason = await call.next_chunk()
                disaggregated_params = chunk.get("disaggregated_params")
                answer.note_prefill(chunk)
                if finish_reason == "length":  # the one token that prefill was asked for
                    finish_reason = None
                is_last = handoff.keeps_first_token and (finish_reason or answer.num_left == 1)
                if is_last or self._state.streams_first_token:
                    answer.relay(chunk, finish_reason)
            call.note_prefilled()
            self._place.prefilled()
            if handoff.needs_decode_call and disaggregated_params is not None:
                await call.drain()  # stopping the call sooner would abort the hand-off
        return disaggregated_params

    async def _prefill_beside(
        self,
        worker: WorkerHandle,
        request: Body,
        decode: Callable[[object], Coroutine[Any, Any, None]],
    ) -> None:
        """Run `decode` while prefill's call is open. Neither may be left waiting for the other."""
        address: asyncio.Future[object] = asyncio.Future()

        async def prefill() -> None:
            async with self._call(worker, PREFILL, request) as call:
                chunk, _ = await call.next_chunk()
                address.set_result(chunk.get("disaggregated_params"))
                await call.drain()
                call.note_prefilled()
                self._place.prefilled()

        async def decode_at_address() -> None:
            await decode(await asyncio.shield(address))

        tasks = prefilling, decoding = [*map(asyncio.create_task, (prefill(), decode_at_address()))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if prefilling.done() and self._is_handing_off:
                prefilling.result()
            await decoding
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _hand_off(self, body: Body, num_before: int, disaggregated_params: object) -> None:
        """Give the KV to a decode worker. While none takes the call, the KV stays valid."""
        state, handoff = self._state, self._handoff
        request = handoff.decode_request(body, disaggregated_params)
        expires_at = time.monotonic() + state.deployment.deadlines.lease_s
        retries = Retries(expires_at)
        while True:
            await state.workers.wait_for_decode_workers()
            decision = await self._place.decode_worker()
            # Our workers check a lease. vLLM would read whatever the blocks hold by now.
            if not handoff.has_heartbeat and time.monotonic() > expires_at:
                raise Unreachable("its KV may have expired while there was no decode worker")
            worker = self._worker_of(decision)
            try:
                return await self._decode(worker, request, len(self._answer) - num_before)
            except BadInput:
                if handoff.needs_decode_call and self._is_handing_off:
                    with contextlib.suppress(BadInput, Unavailable):
                        async with WorkerCall(worker, None, handoff.fetch_request(request)) as call:
                            await call.drain()
                raise
            except Unavailable as error:
                self._failed_id = worker.instance_id
                can_wait = isinstance(error, Unreachable) and not state.deployment.benchmark
                pause_s = retries.pause_s(time.monotonic(), has_run=False) if can_wait else None
                if pause_s is None:
                    raise
                await asyncio.sleep(pause_s)

    async def _decode(self, worker: WorkerHandle, request: Body, num_repeated: int = 0) -> None:
        """Relay tokens to the client, less the first `num_repeated`, which it has from prefill."""
        answer, place, called_at = self._answer, self._place, time.monotonic()
        held, speed = answer.num_context, self._state.speed(GENERATING)
        place.decoding_on(worker.name)
        async with self._call(worker, GENERATING, request) as call:
            chunk, finish_reason = await call.next_chunk()
            while not (chunk.get("token_ids") or finish_reason):
                chunk, finish_reason = await call.next_chunk()
            if self._is_handing_off:
                self._is_handing_off = False
                answer.note_handoff()
                if speed and not self._handoff.is_concurrent:  # then the wait includes the prefill
                    waited_ms = (time.monotonic() - called_at) * 1000
                    self._state.transfers.observe(
                        speed, worker.load, held, waited_ms, worker.host_lag_ms
                    )
            else:
                answer.note_prefill(chunk)
                place.prefilled()
            if answer.is_abandoned:
                return
            # On a GPU a recomputed token may differ. The client's stands, so ask again after it.
            must_match = num_repeated and self._handoff.is_deterministic
            if must_match and chunk["token_ids"][:1] != [answer.last_token]:
                return
            num_tokens = answer.relay(chunk, finish_reason, skip=num_repeated)
            place.generated(num_repeated + num_tokens)
            call.note_tokens(num_tokens, is_last=answer.is_finished)
            while not answer.is_finished:
                num_tokens = answer.relay(*await call.next_chunk())
                place.generated(num_tokens)
                call.note_tokens(num_tokens, is_last=answer.is_finished)
