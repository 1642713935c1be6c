"""A decode worker's side of the leases: claim, keep renewing, release."""

import asyncio
import contextlib
from collections import defaultdict

from decode.connections import PeerConnections
from splitserve.config.deployment import Deadlines
from splitserve.errors import Unavailable
from splitserve.runtime.dynamo_adapter import EndpointClient
from splitserve.runtime.messages import Claim, Fingerprint, KvLease, LeaseAnswer, Release, Renewal


class HandoffRefused(Exception):
    """The lease could not be had, or did not hold. Nothing may be decoded from it."""


class LeaseClient:
    def __init__(
        self,
        renew: EndpointClient,
        release: EndpointClient,
        connections: PeerConnections,
        fingerprint: Fingerprint,
        decode_id: int,
        deadlines: Deadlines,
    ) -> None:
        self._renew, self._release = renew, release
        self._connections = connections
        self._fingerprint = fingerprint
        self._decode_id = decode_id
        self._deadlines = deadlines
        self._held: dict[str, KvLease] = {}

    def __len__(self) -> int:
        return len(self._held)

    async def claim(self, handoff: KvLease, prompt_checksum: int) -> None:
        """Take over the lease. `release` must follow."""
        claim = Claim(
            handoff=handoff,
            prompt_checksum=prompt_checksum,
            fingerprint=self._fingerprint,
            decode_id=self._decode_id,
            wants_peer=handoff.prefill_id not in self._connections.known(),
        )
        answer = await self._ask(self._renew, handoff.prefill_id, claim)
        self._held[handoff.lease_id] = handoff
        if answer.peer:
            self._connections.add(handoff.prefill_id, answer.peer)

    async def release(self, handoff: KvLease) -> None:
        """Raises unless the prefill worker confirms that the lease held until now."""
        try:
            message = Release(handoff.lease_id, self._decode_id)
            await self._ask(self._release, handoff.prefill_id, message)
        finally:
            self._held.pop(handoff.lease_id, None)

    async def give_up(self, handoff: KvLease) -> None:
        with contextlib.suppress(HandoffRefused):  # then the lease expires by itself
            await self.release(handoff)

    async def keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(self._deadlines.lease_s / 5)
            by_owner = defaultdict(list)
            for handoff in self._held.values():
                by_owner[handoff.prefill_id].append(handoff.lease_id)
            renewals = [
                self._ask(self._renew, owner, Renewal(tuple(lease_ids), self._decode_id))
                for owner, lease_ids in by_owner.items()
            ]
            await asyncio.gather(*renewals, return_exceptions=True)
            in_use = {handoff.prefill_id for handoff in self._held.values()}
            for gone in self._connections.known() - in_use - set(self._renew.ids()):
                await self._connections.forget(gone)

    async def _ask(self, endpoint: EndpointClient, prefill_id: int, message: object) -> LeaseAnswer:
        try:
            answer = await endpoint.ask(prefill_id, message, LeaseAnswer, self._deadlines.call_s)
        except Unavailable as error:
            raise HandoffRefused(f"the prefill worker is unavailable: {error}") from error
        if answer.refusal:
            raise HandoffRefused(answer.refusal)
        return answer
