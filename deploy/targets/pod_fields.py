"""The user's own fields for the pods on Kubernetes, from a file that `deploy` never writes."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml

from splitserve.errors import BadInput

FILE = "pod-fields.yaml"

Selector = Literal[
    "all", "workers", "frontend", "router", "prefill", "decode", "aggregated", "autoscaler"
]

_MAX_BYTES = 2**16
_MAX_VALUES = 10_000  # YAML's aliases can make a small file hold any number


class Template(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    metadata: dict[Literal["labels", "annotations"], dict[str, str]] = {}
    spec: dict[str, Any] = {}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would silently drop the first of two equal keys."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise ValueError(f"line {key.start_mark.line + 1} gives {key.value} again")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_pod_fields(path: Path) -> dict[Selector, Template]:
    if not path.is_file():
        return {}
    if path.stat().st_size > _MAX_BYTES:
        raise BadInput(f"{path} has more than the limit of {_MAX_BYTES:,} bytes")
    try:
        with path.open("rb") as file:
            fields = yaml.load(file, _Loader) or {}
        if list(islice(_values_in(fields), _MAX_VALUES, _MAX_VALUES + 1)):
            raise ValueError(f"it has more than the limit of {_MAX_VALUES:,} values")
        return msgspec.convert(fields, dict[Selector, Template])
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BadInput(
            f"cannot read {path}: {' '.join(str(error).split())}. Write it like "
            "`workers: {spec: {priorityClassName: high}}`; docs/deploying.md has the rest"
        ) from error


def with_pod_fields(
    pod: dict[str, Any], fields: dict[Selector, Template], component: str, *, is_worker: bool
) -> dict[str, Any]:
    """The pod's template. The fields for fewer pods win."""
    template: dict[str, Any] = {"metadata": {}, "spec": pod}
    for pods in ("all", "workers" if is_worker else None, component):
        if pods in fields:
            template = _merged(template, msgspec.structs.asdict(fields[pods]))
    return template


def _merged(ours: Any, theirs: Any) -> Any:
    """Tables merge, and so do lists of things that have names. Null removes a key."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        both = ours | {key: _merged(ours.get(key), value) for key, value in theirs.items()}
        return {key: value for key, value in both.items() if value is not None}
    if _are_named(ours) and _are_named(theirs):
        changes, names = {each["name"]: each for each in theirs}, [each["name"] for each in ours]
        kept = [_merged(each, changes.get(each["name"], {})) for each in ours]
        return kept + [each for each in theirs if each["name"] not in names]
    return theirs


def _are_named(items: object) -> bool:
    return isinstance(items, list) and all(
        isinstance(each, dict) and isinstance(each.get("name"), str) for each in items
    )


def _values_in(document: object) -> Iterator[object]:
    yield document
    if isinstance(document, dict | list):
        for each in document.values() if isinstance(document, dict) else document:
            yield from _values_in(each)
