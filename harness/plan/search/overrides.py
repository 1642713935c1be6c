"""The settings that a spec fixes."""

from typing import Any

from deploy.backends import backend_of
from splitserve.config.layout import Role
from splitserve.config.spec import PoolSpec, Spec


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


def hold_choices(spec: Spec) -> tuple[bool, ...]:
    """The values of `holds_first_token` that a split may have, the first guess first."""
    if spec.hold_first_token is not None:
        return (spec.hold_first_token,)
    backend = backend_of(spec)
    if spec.router == "dynamo" or not backend.facts.keeps_first_token:
        return (True,)  # every token comes through decode
    # Published closed-loop runs hold it, and their tokens/s a user is then decode's alone.
    return (True, False) if spec.concurrency else (False, True)
