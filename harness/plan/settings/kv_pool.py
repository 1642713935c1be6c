"""The KV pool that a worker's memory leaves room for, and the longest request that it takes."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from harness.plan.costs.cpu_machine import usual_cpu_tokens
from harness.plan.costs.machines import PREFILL_KV_FRACTION, Machine
from harness.plan.costs.states import States
from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.token_budget import BatchLimits
from harness.plan.question import Choices
from splitserve.config.layout import Pool
from splitserve.config.worker_shape import WorkerShape
from splitserve.errors import BadInput

# vLLM does not start unless its real pool holds a request of max_seq_len. So a limit that we choose
# still fits if the engine needs this much more of each GPU's memory than predicted.
_UNSURE_MEMORY_SHARE = 0.03


class DoesNotFit(BadInput):
    """A worker's memory cannot hold the weights and the longest request."""


class KvPool(NamedTuple):
    num_blocks: int
    fraction: float  # the share of free memory that gives NVIDIA's engines as many blocks


@dataclass(frozen=True)
class WorkerMemory:
    """One worker with given limits on its steps. A request lives on one attention-dp rank."""

    choices: Choices
    machine: Machine
    pool: Pool
    limits: BatchLimits
    request: MeanRequest
    block_size: int

    @cached_property
    def states(self) -> States:
        caches = self.choices.caches(self.pool.role)
        return self.machine.states(self.pool, self.block_size, caches, self.request)

    def offered_context(self) -> int:
        """The model's own context, or else the most whole blocks that a request is sure to get."""
        context = self.machine.config.max_position_embeddings
        if self._offers(context):
            return context
        size = self.block_size
        lengths = range(size, context, size)
        return size * bisect_left(lengths, True, key=lambda length: not self._offers(length))

    def num_blocks(self, max_seq_len: int) -> int:
        """However few they are."""
        free, ranks = self._free_tokens(max_seq_len), self.pool.attention_dp
        if free is None or self._given_blocks:
            return self._given_blocks or self._usual_cpu_blocks
        return int(free * self._fraction(max_seq_len) / self.block_size / ranks) * ranks

    def leaves_context(self, max_seq_len: int) -> bool:
        """Whether states that are set aside leave the model's context, or else half of the pool."""
        half = self.num_blocks(max_seq_len) // self.pool.attention_dp * self.block_size // 2
        context = self.choices.max_seq_len or min(self.machine.config.max_position_embeddings, half)
        length = max(context, max_seq_len)
        return self._request_tokens(length) <= self._room_beside_states(length)

    def kv_pool(self, longest: int, max_seq_len: int) -> KvPool:
        """`longest` is the workload's longest request, which the simulator keeps whole."""
        machine, ranks, given_blocks = self.machine, self.pool.attention_dp, self._given_blocks
        size, free = self.block_size, self._free_tokens(max_seq_len)
        fraction, num_blocks = self._fraction(max_seq_len), self.num_blocks(max_seq_len)
        needed = max(longest + self.states.num_blocks * size, self._request_tokens(max_seq_len))
        fewest_blocks = math.ceil(needed / size) * ranks
        if given_blocks and given_blocks < fewest_blocks:
            raise BadInput(
                f"--kv-blocks {given_blocks} holds {given_blocks // ranks * size:,} tokens, but "
                f"the longest request has {max_seq_len:,}: give at least {fewest_blocks}"
            )
        if free is None:
            return KvPool(max(num_blocks, fewest_blocks), fraction)

        worker = _worker_name(self._worker)
        if not self._free_tokens(0):
            raise DoesNotFit(f"{machine.name} with {machine.weights} weights does not fit {worker}")
        if given_blocks and given_blocks * size >= 0.99 * free:
            most = int(free * fraction / size / ranks) * ranks
            raise DoesNotFit(f"--kv-blocks {given_blocks}: {worker} has room for {most}")
        if given_blocks:
            return KvPool(given_blocks, math.ceil(1e4 * given_blocks * size / free) / 1e4)
        room: float = num_blocks // ranks * size
        if not self.choices.max_seq_len:
            room = min(room, self._sure_tokens(free * fraction))
        if room < needed:
            raise DoesNotFit(
                f"the longest request ({max_seq_len:,} tokens) does not fit {worker}, which has "
                f"room for {int(room):,} beside the weights"
            )
        if self._room_beside_states(max_seq_len) < needed:
            raise DoesNotFit(
                f"the states of a batch of {self.limits.max_batch_size:,} leave {worker} no room "
                f"for the longest request ({max_seq_len:,} tokens)"
            )
        return KvPool(num_blocks, fraction)

    def _offers(self, length: int) -> bool:
        size, free = self.block_size, self._free_tokens(length)
        if free is None or self._given_blocks:
            num_blocks = self.num_blocks(length) // self.pool.attention_dp
            return self._request_tokens(length) <= num_blocks * size
        # At most a prefill worker's usual share in any role, so that a resplit can keep the limit.
        fraction = self.choices.kv_fraction or min(self._fraction(length), PREFILL_KV_FRACTION)
        room = min(self._sure_tokens(free * fraction), self._room_beside_states(length))
        return self._request_tokens(length) <= room

    def _sure_tokens(self, num_tokens: float) -> float:
        """What one rank of a pool has if the prediction errs. A cramped pool counts on half."""
        worker = self._worker
        shares = self.machine.memory_shares(worker, 1, self.request)
        assert shares is not None
        unsure = _UNSURE_MEMORY_SHARE / shares[1]
        return max(num_tokens - unsure, num_tokens / 2) / worker.attention_dp

    def _free_tokens(self, max_seq_len: int) -> float | None:
        return self.machine.kv_tokens(self.pool, self.limits, self.request, max_seq_len)

    def _request_tokens(self, length: int) -> float:
        budget = self.limits.max_num_tokens
        own = self.machine.request_tokens(self._worker, budget, self.request, length)
        return own + self.states.num_blocks * self.block_size

    def _room_beside_states(self, max_seq_len: int) -> float:
        """What a request is sure of, once the engine has set aside the rest of the batch's."""
        if not self.states.is_reserved:
            return math.inf
        ranks, num_tokens = self.pool.attention_dp, self.num_blocks(max_seq_len) * self.block_size
        room = num_tokens / ranks if self._given_blocks else self._sure_tokens(num_tokens)
        num_others = -(-self.limits.max_batch_size // ranks) - 1
        return room - num_others * self.states.num_blocks * self.block_size

    @property
    def _worker(self) -> WorkerShape:
        return self.pool.shape(self.machine.device)

    @property
    def _given_blocks(self) -> int | None:
        return self.choices.pools[self.pool.role].kv_blocks

    @property
    def _usual_cpu_blocks(self) -> int:
        return -(-usual_cpu_tokens(self.machine.config) // self.block_size)

    def _fraction(self, max_seq_len: int) -> float:
        given = self.choices.kv_fraction
        return given or self.machine.kv_fraction(self.pool, self.limits, max_seq_len)


def _worker_name(worker: WorkerShape) -> str:
    if worker.num_devices == 1:
        return f"one {worker.device}"
    return f"{worker.num_devices} x {worker.device}" + f" as {worker.suffix}" * (worker.ep > 1)
