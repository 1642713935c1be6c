"""Run a prompt, answer with its first token, and lease its KV to whoever will decode."""

import asyncio
import time
import uuid
from collections.abc import Awaitable

import msgspec

from prefill.leases import LeaseTable
from splitserve.config.deployment import Deployment
from splitserve.config.layout import Role
from splitserve.engine.loop import Delivery
from splitserve.engine.sequence import Sequence
from splitserve.runtime.dynamo_adapter import Body, Runtime, Send
from splitserve.runtime.messages import Claim, KvLease, LeaseAnswer, Release, Renewal, WorkerStatus
from splitserve.runtime.multiplex import MultiplexedEndpoint
from splitserve.runtime.requests import Request, token_chunk
from splitserve.runtime.worker import Worker, prompt_checksum


class PrefillWorker(Worker):
    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment, deployment.group(Role.PREFILL))
        self._leases = LeaseTable(deployment.deadlines.lease_s)
        self._num_refused = 0

    async def generate(self, request: Request, sequence: Sequence, send: Send) -> None:
        lease_id = request.splitserve.lease_id if request.splitserve else uuid.uuid4().hex
        sequence.max_tokens, sequence.keeps_blocks = 1, lease_id is not None

        # Called within the step, so that no cancellation can come between blocks and lease.
        def deliver(delivery: Delivery) -> None:
            chunk = token_chunk(*delivery)
            if lease_id and sequence.blocks:
                chunk["disaggregated_params"] = msgspec.to_builtins(self._lease(lease_id, sequence))
            send(chunk)

        stream = self.engine.add(sequence, deliver)
        try:
            await stream.finished.wait()
        finally:
            self.engine.remove(stream)

    async def start_handoffs(self, runtime: Runtime) -> list[Awaitable[object]]:
        renew = MultiplexedEndpoint(runtime, self.path("prefill", "renew"), self._renew)
        release = MultiplexedEndpoint(runtime, self.path("prefill", "release"), self._release)
        return [renew.serving, release.serving, self._sweep()]

    def with_handoff_counters(self, status: WorkerStatus) -> WorkerStatus:
        return msgspec.structs.replace(
            status,
            leases=len(self._leases),
            leases_expired=self._leases.num_expired,
            handoffs_refused=self._num_refused,
            transfers=0,
            kv_bytes_received=0,
        )

    def _lease(self, lease_id: str, sequence: Sequence) -> KvLease:
        blocks, sequence.blocks = sequence.blocks, []
        handoff = KvLease(
            lease_id=lease_id,
            prefill_id=self.instance_id,
            blocks=tuple(blocks),
            first_token=sequence.tokens[-1],
        )
        if not self._leases.grant(handoff, prompt_checksum(sequence.tokens[:-1]), time.monotonic()):
            self.engine.free(blocks)
        return handoff

    async def _renew(self, body: Body, send: Send) -> None:
        """A lease's first renewal is its claim."""
        message: Claim | Renewal = msgspec.convert(body, Claim | Renewal)
        now, answer = time.monotonic(), LeaseAnswer()
        if isinstance(message, Renewal):
            for lease_id in message.lease_ids:
                self._leases.renew(lease_id, message.decode_id, now)
        elif refusal := message.fingerprint.difference(self.fingerprint) or self._leases.claim(
            message.handoff, message.prompt_checksum, message.decode_id, now
        ):
            self._num_refused += 1
            answer = LeaseAnswer(refusal)
        elif message.wants_peer:
            answer = LeaseAnswer(peer=self.agent.describe())
        send(msgspec.to_builtins(answer))

    async def _release(self, body: Body, send: Send) -> None:
        """No refusal means that the lease held until now, so what was read under it is sound."""
        message = msgspec.convert(body, Release)
        blocks = self._leases.release(message.lease_id, message.decode_id, time.monotonic())
        self.engine.free(blocks or [])
        send(msgspec.to_builtins(LeaseAnswer(None if blocks else "the lease had ended")))

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self.deployment.deadlines.lease_s / 10)
            for blocks in self._leases.sweep(time.monotonic()):
                self.engine.free(blocks)
