"""Generate: from a prefill worker's KV if the request brings a hand-off, else from the prompt."""

import asyncio
import logging
from collections.abc import Awaitable

import msgspec

from decode.claims import Claims, HandoffRefused
from decode.puller import Puller
from splitserve.config.deployment import Deployment
from splitserve.engine.loop import Stream
from splitserve.engine.sequence import Sequence
from splitserve.errors import RunFailed
from splitserve.runtime.child import Background
from splitserve.runtime.dynamo_adapter import Runtime, Send
from splitserve.runtime.messages import Handoff, WorkerStatus
from splitserve.runtime.requests import Request, token_chunk
from splitserve.runtime.worker import Worker, prompt_checksum

_log = logging.getLogger(__name__)


class DecodeWorker(Worker):
    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment, deployment.groups[-1])
        self._background = Background()
        self._num_refused = 0
        self._claims: Claims
        self._puller: Puller | None = None

    async def start_handoffs(self, runtime: Runtime) -> list[Awaitable[object]]:
        self._claims = Claims(
            await runtime.peers(self.path("prefill", "renew")),
            await runtime.peers(self.path("prefill", "release")),
            self.agent,
            self.fingerprint,
            self.instance_id,
            self.deployment.deadlines,
        )
        self._puller = Puller(self, self._claims)
        return [self._claims.keep_renewing()]

    async def generate(self, request: Request, sequence: Sequence, send: Send) -> None:
        if request.prefill_result is not None:
            try:
                handoff, peer_name = await self._accept(request)
            except HandoffRefused as error:
                self._num_refused += 1
                _log.warning("hand-off refused: %s", error)
                self._fail_a_benchmark(str(error))
            else:
                return await self._continue(sequence, handoff, peer_name, send)
        stream = self.engine.add(sequence, lambda delivery: send(token_chunk(*delivery)))
        try:
            await stream.finished.wait()
        finally:
            self.engine.remove(stream)
        return None

    def with_handoff_counters(self, status: WorkerStatus) -> WorkerStatus:
        if self._puller is None:
            return status
        return msgspec.structs.replace(
            status,
            leases=len(self._claims),
            handoffs_refused=self._num_refused,
            transfers=self._puller.num_under_way,
            transfers_done=self._puller.num_done,
            transfers_failed=self._puller.num_failed,
            transfer_s=self._puller.total_s,
            kv_bytes_received=self._puller.kv_bytes,
        )

    async def _accept(self, request: Request) -> tuple[Handoff, str]:
        assert request.prefill_result is not None
        try:
            handoff = msgspec.convert(request.prefill_result.get("disaggregated_params"), Handoff)
        except msgspec.ValidationError as error:
            raise HandoffRefused(f"it is malformed: {error}") from error
        claim = self._claims.claim(handoff, prompt_checksum(request.token_ids))
        claiming = self._background.start(claim)
        try:
            return handoff, await asyncio.shield(claiming)
        except asyncio.CancelledError:
            self._background.start(self._give_up_after(claiming, handoff))
            raise

    async def _give_up_after(self, claiming: Awaitable[str], handoff: Handoff) -> None:
        await asyncio.gather(claiming, return_exceptions=True)
        await self._claims.give_up(handoff)

    async def _continue(
        self, sequence: Sequence, handoff: Handoff, peer_name: str, send: Send
    ) -> None:
        """The lease is ours. The pull releases it; if there is no pull, we do."""
        sequence.append(handoff.first_token)
        if sequence.finish_reason:
            self._background.start(self._claims.give_up(handoff))
            send(token_chunk([handoff.first_token], sequence.finish_reason))
            return
        pulls: list[asyncio.Task[None]] = []
        failures: list[str] = []

        async def pull(stream: Stream) -> None:
            assert self._puller
            failure = await self._puller.pull(stream, handoff, peer_name)
            if failure and self.deployment.benchmark:
                failures.append(failure)
                stream.finished.set()

        stream = self.engine.add(
            sequence,
            lambda delivery: send(token_chunk(*delivery)),
            on_blocks=lambda: pulls.append(self._background.start(pull(stream))),
        )
        try:
            await stream.finished.wait()
        finally:
            self.engine.remove(stream)
            if not pulls:
                self._background.start(self._claims.give_up(handoff))
        if failures:
            self._fail_a_benchmark(failures[0])

    def _fail_a_benchmark(self, reason: str) -> None:
        if self.deployment.benchmark:
            raise RunFailed(f"a hand-off failed, and a benchmark may not recompute it: {reason}")
