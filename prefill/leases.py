"""Who may read which blocks, and until when. Pure: the caller supplies the time."""

from dataclasses import dataclass

from splitserve.runtime.messages import KvLease


@dataclass(slots=True)
class _Lease:
    handoff: KvLease
    prompt_checksum: int
    expires: float
    claimant: int | None = None


class LeaseTable:
    """Owns a hand-off's blocks from `grant` until `release` or `sweep` returns them.

    Once a decode worker has claimed a lease, nothing else can release it, so its blocks stay
    pinned while that worker lives and renews. An id is never granted twice.
    """

    def __init__(self, lease_s: float) -> None:
        self._lease_s = lease_s
        self._leases: dict[str, _Lease] = {}
        # A release can overtake its own request. It is remembered until this time.
        self._released_early: dict[str, float] = {}
        self.num_expired = 0

    def __len__(self) -> int:
        return len(self._leases)

    def grant(self, handoff: KvLease, prompt_checksum: int, now: float) -> bool:
        """False if the lease is no longer wanted, and the blocks are still the caller's."""
        if handoff.lease_id in self._released_early:
            return False
        assert handoff.lease_id not in self._leases
        self._leases[handoff.lease_id] = _Lease(handoff, prompt_checksum, now + self._lease_s)
        return True

    def claim(
        self, handoff: KvLease, prompt_checksum: int, claimant: int, now: float
    ) -> str | None:
        """Returns the reason for a refusal."""
        lease = self._leases.get(handoff.lease_id)
        if lease is None:
            return "the lease is unknown: used, expired, or from before a restart"
        if lease.claimant is not None:
            return "the lease is already claimed"
        if lease.handoff != handoff or lease.prompt_checksum != prompt_checksum:
            return "the lease is for other blocks, or another prompt"
        lease.claimant, lease.expires = claimant, now + self._lease_s
        return None

    def renew(self, lease_id: str, claimant: int, now: float) -> None:
        lease = self._leases.get(lease_id)
        if lease and lease.claimant == claimant:
            lease.expires = now + self._lease_s

    def release(self, lease_id: str, claimant: int | None, now: float) -> list[int] | None:
        """The blocks to free, or None if there is no such lease, or it is another's."""
        lease = self._leases.get(lease_id)
        if lease is None:
            self._released_early[lease_id] = now + self._lease_s
            return None
        if lease.claimant not in (None, claimant):
            return None
        return list(self._leases.pop(lease_id).handoff.blocks)

    def sweep(self, now: float) -> list[list[int]]:
        """End the leases that have expired, and return the blocks of each."""
        self._released_early = {id_: end for id_, end in self._released_early.items() if end > now}
        expired = [id_ for id_, lease in self._leases.items() if lease.expires <= now]
        self.num_expired += len(expired)
        return [list(self._leases.pop(id_).handoff.blocks) for id_ in expired]
