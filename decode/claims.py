"""A decode worker's side of the leases: claim, keep renewing, release."""

import asyncio
import contextlib
from collections import defaultdict

from splitserve.config.deployment import Deadlines
from splitserve.errors import Unavailable
from splitserve.runtime.dynamo_adapter import Peers
from splitserve.runtime.messages import Claim, Fingerprint, Handoff, LeaseAnswer, Release, Renewal
from splitserve.runtime.transfer import KvAgent, TransferFailed


class HandoffRefused(Exception):
    """The lease could not be had, or did not hold. Nothing may be decoded from it."""


class Claims:
    def __init__(
        self,
        renew: Peers,
        release: Peers,
        agent: KvAgent,
        fingerprint: Fingerprint,
        decode_id: int,
        deadlines: Deadlines,
    ) -> None:
        self._renew, self._release = renew, release
        self._agent = agent
        self._fingerprint = fingerprint
        self._decode_id = decode_id
        self._deadlines = deadlines
        self._held: dict[str, Handoff] = {}
        self._peer_names: dict[int, str] = {}  # NIXL's name for each prefill worker

    def __len__(self) -> int:
        return len(self._held)

    async def claim(self, handoff: Handoff, prompt_checksum: int) -> str:
        """Take over the lease, and return the peer to read from. `release` must follow."""
        peer_name = self._peer_names.get(handoff.prefill_id)
        claim = Claim(
            handoff=handoff,
            prompt_checksum=prompt_checksum,
            fingerprint=self._fingerprint,
            decode_id=self._decode_id,
            wants_peer=peer_name is None,
        )
        answer = await self._ask(self._renew, handoff.prefill_id, claim)
        self._held[handoff.lease_id] = handoff
        if peer_name is None:
            assert answer.peer
            try:
                await asyncio.to_thread(self._agent.add_peer, answer.peer)
            except TransferFailed as error:
                await self.give_up(handoff)
                raise HandoffRefused(str(error)) from error
            peer_name = self._peer_names[handoff.prefill_id] = answer.peer.name
        return peer_name

    async def release(self, handoff: Handoff) -> None:
        """Raises unless the prefill worker confirms that the lease held until now."""
        try:
            message = Release(handoff.lease_id, self._decode_id)
            await self._ask(self._release, handoff.prefill_id, message)
        finally:
            self._held.pop(handoff.lease_id, None)

    async def give_up(self, handoff: Handoff) -> None:
        with contextlib.suppress(HandoffRefused):  # then the lease expires by itself
            await self.release(handoff)

    async def forget_peer(self, prefill_id: int) -> None:
        """Drop a connection that has failed or is no longer needed. A later claim makes another."""
        if name := self._peer_names.pop(prefill_id, None):
            await asyncio.to_thread(self._agent.remove_peer, name)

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
            for gone in self._peer_names.keys() - in_use - set(self._renew.ids()):
                await self.forget_peer(gone)

    async def _ask(self, endpoint: Peers, prefill_id: int, message: object) -> LeaseAnswer:
        try:
            answer = await endpoint.ask(prefill_id, message, LeaseAnswer, self._deadlines.call_s)
        except Unavailable as error:
            raise HandoffRefused(f"the prefill worker is unavailable: {error}") from error
        if answer.refusal:
            raise HandoffRefused(answer.refusal)
        return answer
