"""One request's way through the workers: prefill, hand-off, decode, and again if any fails."""

import asyncio
import logging
import uuid

from router.answer import Answer
from router.tally import Tally
from router.workers.choice import Chooser
from router.workers.member import Member
from router.workers.roster import NoWorkers, Roster
from splitserve.config.deployment import Deployment
from splitserve.errors import RunFailed, Unavailable
from splitserve.runtime.dynamo_adapter import Body, Call
from splitserve.runtime.messages import Release
from splitserve.runtime.requests import BYPASS

# Attempts in a row that yield no token. A request that kills its workers must not kill them all.
_MOST_FRUITLESS_ATTEMPTS = 6
_BACK_OFF_S = 0.05

_log = logging.getLogger(__name__)


class Journey:
    def __init__(
        self, answer: Answer, deployment: Deployment, roster: Roster, chooser: Chooser, tally: Tally
    ) -> None:
        self._answer = answer
        self._deployment = deployment
        self._roster = roster
        self._chooser = chooser
        self._tally = tally
        # While this is true, a prefill worker may hold KV that only a decode call will free.
        self.owes_decode_call = False

    async def run(self) -> None:
        answer, num_fruitless = self._answer, 0
        while not (answer.is_finished or answer.is_abandoned):
            num_before = len(answer)
            try:
                await self._attempt()
            except Unavailable as error:
                self.owes_decode_call = False
                num_fruitless = 0 if len(answer) > num_before + 1 else num_fruitless + 1
                is_hopeless = isinstance(error, NoWorkers) or self._deployment.benchmark
                if is_hopeless or num_fruitless > _MOST_FRUITLESS_ATTEMPTS:
                    raise
                self._tally.migrations += 1
                _log.warning("moving a request after %d tokens: %s", len(answer), error)
                if num_fruitless > 1:
                    await asyncio.sleep(_BACK_OFF_S * 2 ** (num_fruitless - 2))

    async def _attempt(self) -> None:
        decodes = await self._roster.wait_for_decode_workers()
        prefills = self._roster.prefill_workers()
        body, layout = self._answer.rest(), self._deployment.layout
        if layout.prefill and not prefills and self._deployment.benchmark:
            raise RunFailed(f"no prefill worker is left, and a benchmark measures only {layout}")
        if self._answer.num_left == 1 and not self._deployment.has_own_workers:
            prefills = []  # NVIDIA's prefill worker would keep KV that nobody fetches
        first = self._chooser.first(len(body["token_ids"]), prefills, decodes)
        if first in prefills:
            await self._split(first, body)
        else:
            self._tally.local_prefills += layout.prefill is not None
            await self._decode(first, body | {"annotations": [*body["annotations"], BYPASS]})

    async def _split(self, prefill: Member, body: Body) -> None:
        """We own the hand-off until a decode worker has it, and give it back if none does."""
        answer, is_ours = self._answer, self._deployment.has_own_workers
        # We name the lease, so that it can be released even if we never see the answer.
        lease_id = uuid.uuid4().hex if is_ours and answer.num_left > 1 else None
        asked = body | {"stop_conditions": body["stop_conditions"] | {"max_tokens": 1}}
        if is_ours:
            asked["splitserve"] = {"lease_id": lease_id}
        self.owes_decode_call = not is_ours
        num_before, failed_decode_id = len(answer), None
        try:
            handoff = await self._prefill(prefill, asked)
            if answer.is_finished:
                lease_id = None
                return
            decode = self._chooser.decode(await self._roster.wait_for_decode_workers())
            body = body | {"prefill_result": {"disaggregated_params": handoff}}
            try:
                await self._decode(decode, body, repeats_token=len(answer) > num_before)
            except Unavailable:
                failed_decode_id = decode.instance_id
                raise
        finally:
            if lease_id and not answer.is_finished and len(answer) <= num_before + 1:
                self._roster.release(prefill, Release(lease_id, failed_decode_id))

    async def _prefill(self, member: Member, body: Body) -> object:
        """Stream the first token at once, and return what decode needs in order to fetch the KV."""
        num_tokens, handoff = len(body["token_ids"]), None
        member.own.queued += num_tokens
        member.own.in_flight += 1
        try:
            async with member.call(body) as call:
                while True:
                    chunk, finish_reason = await _next_chunk(call)
                    handoff = chunk.get("disaggregated_params") or handoff
                    goes_on = finish_reason in (None, "length")  # the length is ours, of 1
                    tokens = chunk.get("token_ids") or []
                    self._answer.extend(chunk, tokens, None if goes_on else finish_reason)
                    if handoff is not None and not self._deployment.has_own_workers:
                        # Stopped before its stream ends, NVIDIA's worker aborts the hand-off.
                        while await call.next() is not None:
                            pass
                    if self._answer.is_finished or handoff is not None:
                        return handoff
        finally:
            member.own.queued -= num_tokens
            member.own.in_flight -= 1

    async def _decode(self, member: Member, body: Body, *, repeats_token: bool = False) -> None:
        answer, load = self._answer, member.own
        held = answer.num_prompt_tokens + len(answer)
        queued = 0 if "prefill_result" in body else held
        load.queued += queued
        load.held += held
        load.in_flight += 1
        try:
            async with member.call(body) as call:
                while not answer.is_finished:
                    chunk, finish_reason = await _next_chunk(call)
                    self.owes_decode_call = False
                    if answer.is_abandoned:
                        return
                    tokens = chunk.get("token_ids") or []
                    if tokens and repeats_token:
                        # On a GPU a recomputed token may differ. What the client has stands.
                        if self._deployment.has_own_workers and tokens[0] != answer.last_token:
                            return
                        tokens, repeats_token = tokens[1:], False
                        answer.handed_over()
                    if tokens:
                        load.queued -= queued
                        load.held += len(tokens)
                        queued, held = 0, held + len(tokens)
                    answer.extend(chunk, tokens, finish_reason)
        finally:
            load.queued -= queued
            load.held -= held
            load.in_flight -= 1


async def _next_chunk(call: Call) -> tuple[Body, str | None]:
    """A chunk and why it is the last, if it is. Every way for a worker to fail raises."""
    chunk = await call.next()
    if chunk is None:
        raise Unavailable("its stream ended early")
    reason = chunk.get("finish_reason")
    if isinstance(reason, dict):
        raise Unavailable(f"its engine failed: {reason.get('error')}")
    if reason in ("error", "cancelled", "abort", "timeout"):
        raise Unavailable(f"its engine ended the request ({reason})")
    return chunk, None if reason in ("not_finished", "unknown") else reason
