"""The settings that a spec fixes, and cautious ones for a model that cannot be planned."""

from typing import Any

from deploy.backends import backend_of
from harness.models import acceptance_of
from harness.plan.caching import has_cache
from harness.plan.search.streaming import with_stream_interval
from harness.workload.workload import Workload
from splitserve.config.deployment import EngineSettings, WorkerGroup
from splitserve.config.layout import Layout, Role
from splitserve.config.spec import PoolSpec, Spec

USUAL_SEQ_LEN = 8192
_UNPLANNED_KV_FRACTION = 0.9
_GUESSED_TOKENS_PER_S = 3000  # of one GPU


def overrides_for(spec: Spec, role: Role) -> PoolSpec:
    """The user's settings for a pool: its own table's, else the spec's."""
    table = spec.prefill if role is Role.PREFILL else spec.decode
    return PoolSpec(
        max_batch_size=table.max_batch_size or spec.max_batch_size,
        max_num_tokens=table.max_num_tokens or spec.max_num_tokens,
        kv_blocks=table.kv_blocks or spec.kv_blocks,
        engine=_merged(spec.engine, table.engine),
    )


def _merged(base: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in extra.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both else value
    return merged


def has_bounds(spec: Spec) -> bool:
    """Whether the user asked for any, beyond the defaults."""
    return bool(spec.ttft_ms or spec.tpot_ms or spec.scenario == "interactive")


def hold_choices(spec: Spec) -> tuple[bool, ...]:
    """The values of `holds_first_token` that a split may have, the first guess first."""
    if spec.hold_first_token is not None:
        return (spec.hold_first_token,)
    backend = backend_of(spec)
    if spec.router == "dynamo" or not backend.can_send_first_token_early:
        return (True,)  # every token comes through decode
    # Published closed-loop runs hold it, and their tokens/s a user is then decode's alone.
    return (True, False) if spec.concurrency else (False, True)


def unplanned_groups(
    spec: Spec, layout: Layout, workload: Workload | None, context: int | None
) -> tuple[WorkerGroup, ...]:
    """Cautious settings for a model whose costs and memory are unknown."""
    longest = workload.longest_request if workload else 0
    max_seq_len = spec.max_seq_len or max(longest, min(context or USUAL_SEQ_LEN, USUAL_SEQ_LEN))
    groups = []
    for pool in layout.pools:
        given, block_size = overrides_for(spec, pool.role), spec.block_size or 32
        batch = given.max_batch_size or min(256, given.max_num_tokens or 256)
        engine = EngineSettings(
            max_batch_size=batch,
            max_num_tokens=given.max_num_tokens
            or max(max_seq_len, 2 * batch * (1 + spec.num_drafts)),
            max_seq_len=max_seq_len,
            block_size=block_size,
            num_blocks=given.kv_blocks or 16 * -(-max_seq_len // block_size),
            kv_fraction=spec.kv_fraction or _UNPLANNED_KV_FRACTION,
            scheduling=backend_of(spec).scheduling,
            stream_interval=spec.stream_interval or 1,
            prefix_caching=has_cache(spec, pool.role),
            kv_dtype=spec.kv_dtype,
            num_drafts=spec.num_drafts,
            acceptance=acceptance_of(spec),
            extra=given.engine,
        )
        holds = layout.prefill is not None and pool is layout.decode and hold_choices(spec)[0]
        groups.append(WorkerGroup(pool=pool, engine=engine, holds_first_token=holds))
    return with_stream_interval(spec, tuple(groups), _GUESSED_TOKENS_PER_S * layout.num_devices)
