"""Pull a prompt's KV into reserved blocks, while the engine keeps stepping."""

import asyncio
import logging
import time

from decode.connections import PeerConnections
from decode.lease_client import HandoffRefused, LeaseClient
from splitserve.engine.emulated import EmulatedRunner
from splitserve.engine.loop import Stream
from splitserve.engine.stepper import EmulatedStepper
from splitserve.runtime.child import BackgroundTasks
from splitserve.runtime.messages import KvLease
from splitserve.runtime.transfer import TransferFailed, TransferStuck
from splitserve.runtime.worker import Worker

_log = logging.getLogger(__name__)


class KvPuller:
    def __init__(self, worker: Worker, leases: LeaseClient, connections: PeerConnections) -> None:
        self._worker = worker
        self._leases = leases
        self._connections = connections
        self._stuck = BackgroundTasks()
        self.num_done = 0
        self.num_failed = 0
        self.kv_bytes = 0
        self.total_s = 0.0

    @property
    def num_under_way(self) -> int:
        return len(self._worker.engine.scheduler.pulling) + len(self._stuck)

    async def pull(self, stream: Stream, handoff: KvLease) -> str | None:
        """Read, release the lease, and return the sequence to the scheduler.

        Returns why the KV did not arrive, in which case the scheduler computes it.
        """
        failure = await self._read(stream, handoff)
        try:
            await self._leases.release(handoff)
        except HandoffRefused as error:
            failure = failure or str(error)
        if failure:
            self.num_failed += 1
            _log.warning("transfer of lease %s failed: %s", handoff.lease_id, failure)
        self._worker.engine.end_pull(stream, arrived=failure is None)
        return failure

    async def _read(self, stream: Stream, handoff: KvLease) -> str | None:
        worker, sequence = self._worker, stream.sequence
        num_prompt = len(sequence.tokens) - 1
        # Any later blocks stand for a model's state, which only an emulation has.
        wanted = slice(sequence.num_published, -(-num_prompt // worker.group.engine.block_size))
        lacking, remote = sequence.blocks[wanted], handoff.blocks[wanted]
        timeout_s = worker.deployment.deadlines.read_s
        try:
            peer_name = await self._connections.begin_read(handoff.prefill_id)
            started = time.monotonic()
            if lacking:
                await asyncio.to_thread(worker.agent.read, peer_name, lacking, remote, timeout_s)
        except TransferStuck as stuck:
            self._stuck.start(self._quarantine(stuck, handoff.prefill_id, sequence.blocks))
            sequence.blocks = []
            return str(stuck)
        except TransferFailed as error:
            await self._connections.end_read(handoff.prefill_id, failed=True)
            return str(error)
        await self._connections.end_read(handoff.prefill_id, failed=False)
        if isinstance(worker.runner, EmulatedRunner):
            stepper, start = worker.engine.stepper, sequence.num_computed
            assert isinstance(stepper, EmulatedStepper)
            is_sound = worker.runner.holds(sequence.tokens[start:-1], start, sequence.blocks)
            await asyncio.sleep(stepper.pull(sequence.rank, started, num_prompt - start))
            if not is_sound:
                return "the emulated payload arrived damaged"
        self.num_done += 1
        self.kv_bytes += len(lacking) * worker.runner.kv.block_bytes
        self.total_s += time.monotonic() - started
        return None

    async def _quarantine(self, stuck: TransferStuck, prefill_id: int, blocks: list[int]) -> None:
        """Own the blocks of an overdue read for as long as its bytes could still land in them."""
        while not await asyncio.to_thread(self._worker.agent.has_ended, stuck):
            await asyncio.sleep(0.1)
        self._worker.engine.free(blocks)
        await self._connections.end_read(prefill_id, failed=True)
