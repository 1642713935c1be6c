"""An engine's planned settings with the user's further keys, which may not contradict them."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from splitserve.errors import BadInput

BY_LAYOUT = "set it with the layout, as in 2P+3Dtp2, 1Atep8 or 1Adep8"
NO_OTHER_PARALLELISM = "a worker has only the GPUs that the layout gives it"
NO_REUSE = "MLPerf forbids reuse across requests; measure with it by --prefix-caching"


def set_with(flag: str) -> str:
    return f"set it with {flag}"


def with_user_keys(
    planned: Mapping[str, Any], extra: Mapping[str, Any], fixed: Mapping[str, str]
) -> dict[str, Any]:
    """`fixed` has the dotted keys that must stay as planned, each with the reason."""
    settings = _merged(planned, msgspec.to_builtins(extra))
    before, after = dict(flatten(planned)), dict(flatten(settings))
    for key, reason in fixed.items():
        if _under(key, after) != _under(key, before):
            given = after.get(key, "changed" if _under(key, after) else "dropped")
            raise BadInput(f"engine key {key} cannot be {given!r}: {reason}")
    return settings


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value in nested tables, with its dotted key."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def table_of(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _under(key: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if f"{name}.".startswith(f"{key}.")}


def _merged(base: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in extra.items():
        if "." in key:
            raise BadInput(f"engine key {key!r} has a dot in its name: write it without quotes")
        merged[key] = _merged(table_of(base, key), value) if isinstance(value, dict) else value
    return merged
