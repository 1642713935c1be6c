"""Generate: from a prefill worker's KV if the request brings a hand-off, else from the prompt."""

import asyncio
import logging
from collections.abc import Awaitable

import msgspec

from decode.connections import PeerConnections
from decode.lease_client import HandoffRefused, LeaseClient
from decode.puller import KvPuller
from splitserve.config.deployment import Deployment
from splitserve.engine.loop import Stream
from splitserve.engine.sequence import Sequence
from splitserve.errors import RunFailed
from splitserve.runtime.child import BackgroundTasks
from splitserve.runtime.dynamo_adapter import Runtime, Send
from splitserve.runtime.messages import KvLease, WorkerStatus
from splitserve.runtime.multiplex import multiplexed_client
from splitserve.runtime.requests import Request, token_chunk
from splitserve.runtime.worker import Worker, prompt_checksum

_log = logging.getLogger(__name__)


class DecodeWorker(Worker):
    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment, deployment.groups[-1])
        self._background = BackgroundTasks()
        self._num_refused = 0
        self._leases: LeaseClient
        self._puller: KvPuller | None = None

    async def start_handoffs(self, runtime: Runtime) -> list[Awaitable[object]]:
        connections = PeerConnections(self.agent)
        self._leases = LeaseClient(
            await multiplexed_client(runtime, self.path("prefill", "renew")),
            await multiplexed_client(runtime, self.path("prefill", "release")),
            connections,
            self.fingerprint,
            self.instance_id,
            self.deployment.deadlines,
        )
        self._puller = KvPuller(self, self._leases, connections)
        return [self._leases.keep_renewing()]

    async def generate(self, request: Request, sequence: Sequence, send: Send) -> None:
        if request.prefill_result is not None:
            try:
                handoff = await self._accept(request)
            except HandoffRefused as error:
                self._num_refused += 1
                _log.warning("hand-off refused: %s", error)
                self._fail_a_benchmark(str(error))
            else:
                return await self._continue(sequence, handoff, send)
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
            leases=len(self._leases),
            handoffs_refused=self._num_refused,
            transfers=self._puller.num_under_way,
            transfers_done=self._puller.num_done,
            transfers_failed=self._puller.num_failed,
            transfer_s=self._puller.total_s,
            kv_bytes_received=self._puller.kv_bytes,
        )

    async def _accept(self, request: Request) -> KvLease:
        assert request.prefill_result is not None
        try:
            handoff = msgspec.convert(request.prefill_result.get("disaggregated_params"), KvLease)
        except msgspec.ValidationError as error:
            raise HandoffRefused(f"it is malformed: {error}") from error
        claim = self._leases.claim(handoff, prompt_checksum(request.token_ids))
        claiming = self._background.start(claim)
        try:
            await asyncio.shield(claiming)
        except asyncio.CancelledError:
            self._background.start(self._give_up_after(claiming, handoff))
            raise
        return handoff

    async def _give_up_after(self, claiming: Awaitable[None], handoff: KvLease) -> None:
        await asyncio.gather(claiming, return_exceptions=True)
        await self._leases.give_up(handoff)

    async def _continue(self, sequence: Sequence, handoff: KvLease, send: Send) -> None:
        """The lease is ours. The pull releases it; if there is no pull, we do."""
        sequence.append(handoff.first_token)
        if sequence.finish_reason:
            self._background.start(self._leases.give_up(handoff))
            send(token_chunk([handoff.first_token], sequence.finish_reason))
            return
        pulls: list[asyncio.Task[None]] = []
        failures: list[str] = []

        async def pull(stream: Stream) -> None:
            assert self._puller
            failure = await self._puller.pull(stream, handoff)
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
                self._background.start(self._leases.give_up(handoff))
        if failures:
            self._fail_a_benchmark(failures[0])

    def _fail_a_benchmark(self, reason: str) -> None:
        if self.deployment.benchmark:
            raise RunFailed(f"a hand-off failed, and a benchmark may not recompute it: {reason}")
