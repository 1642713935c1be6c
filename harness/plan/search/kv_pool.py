"""The KV pool that a worker's memory leaves room for."""

import math
from typing import NamedTuple

from deploy.backends import backend_of
from harness.models import weights_of
from harness.plan.costs.machines import Machine, usual_cpu_tokens
from harness.plan.costs.steady import Shape
from harness.plan.search.overrides import overrides_for
from splitserve.config.layout import Pool, Role
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

# MLPerf's split submissions leave a prefill worker more room, for its transfer buffers.
_KV_FRACTION, _PREFILL_KV_FRACTION = 0.95, 0.85


class DoesNotFit(BadInput):
    """A worker's memory cannot hold the weights and the longest request."""


class BatchLimits(NamedTuple):
    """The most that one step of a whole worker may hold."""

    max_num_tokens: int
    max_batch_size: int


class KvPool(NamedTuple):
    num_blocks: int
    fraction: float  # the share of free memory that gives NVIDIA's engines as many blocks


def block_size_of(spec: Spec, machine: Machine) -> int:
    return spec.block_size or max(machine.block_size, backend_of(spec).block_multiple(spec.device))


def kv_pool(
    spec: Spec, machine: Machine, pool: Pool, limits: BatchLimits, shape: Shape, longest: int
) -> KvPool:
    """`longest` is the request, in tokens, that each attention-dp rank must be able to hold."""
    size, ranks = block_size_of(spec, machine), pool.attention_dp
    given_blocks, fewest_blocks = (
        overrides_for(spec, pool.role).kv_blocks,
        -(-longest // size) * ranks,
    )
    if given_blocks and given_blocks < fewest_blocks:
        raise BadInput(
            f"--kv-blocks {given_blocks} holds {given_blocks // ranks * size:,} tokens, but the "
            f"longest request has {longest:,}: give at least {fewest_blocks}"
        )
    usual = _PREFILL_KV_FRACTION if pool.role is Role.PREFILL else _KV_FRACTION
    fraction = spec.kv_fraction or usual
    free = machine.kv_tokens(pool.shape(spec.device), *limits, shape)
    if free is None:
        usual_blocks = -(-usual_cpu_tokens(machine.config) // size)
        return KvPool(given_blocks or max(usual_blocks, fewest_blocks), fraction)

    num_blocks = int(free * fraction / size / ranks) * ranks
    worker = _worker_name(spec, pool)
    if not free:
        raise DoesNotFit(f"{spec.model} with {weights_of(spec)} weights does not fit {worker}")
    if given_blocks and given_blocks * size >= 0.99 * free:
        raise DoesNotFit(f"--kv-blocks {given_blocks}: {worker} has room for {num_blocks}")
    if given_blocks:
        return KvPool(given_blocks, math.ceil(1e4 * given_blocks * size / free) / 1e4)
    if num_blocks < fewest_blocks:
        raise DoesNotFit(
            f"the longest request ({longest:,} tokens) does not fit {worker}, which has "
            f"room for {num_blocks // ranks * size:,} beside the weights"
        )
    return KvPool(num_blocks, fraction)


def _worker_name(spec: Spec, pool: Pool) -> str:
    if pool.devices_per_worker == 1:
        return f"one {spec.device}"
    return f"{pool.devices_per_worker} x {spec.device}" + f" as {pool.suffix}" * (pool.ep > 1)
