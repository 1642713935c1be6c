"""Keeps each `$ref` within its own tool under `tool_choice` `required`.

Dynamo then puts all tools' parameters into one schema, and moves their `$defs` to its root. Any
other reference would be resolved against that root, and two tools' definitions could share a name.
"""

import copy
from collections.abc import Iterator

from router.http.chat_messages import Json, dicts_in

_DEFINITIONS = ("$defs", "definitions")
_NAMED_SCHEMAS = (*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas")
_VALUES = ("const", "enum", "default", "examples")


def separate_references(functions: list[Json]) -> None:
    """The model is shown these schemas too, so they are changed only if Dynamo needs it."""
    schemas = dicts_in([function.get("parameters") for function in functions])
    if not _can_merge(schemas):
        for index, schema in enumerate(schemas):
            _move_under_defs(schema, f"tool{index}")


def _can_merge(schemas: list[Json]) -> bool:
    merged: Json = {}
    for schema in schemas:
        own = schema.get("$defs")
        for name, definition in own.items() if isinstance(own, dict) else ():
            if merged.setdefault(name, definition) != definition:
                return False
        for part in _references(schema):
            if "$id" in schema or not part["$ref"].startswith("#/$defs/"):
                return False
    return True


def _move_under_defs(schema: Json, tool: str) -> None:
    """Definitions get names of this tool's own. Other pointers go into a copy of the schema."""
    base, needs_copy = str(schema.pop("$id", "")).removesuffix("#"), False
    for part in _references(schema):
        match part["$ref"].removeprefix(base).split("/", 2):
            case ["#", kind, rest] if kind in _DEFINITIONS:
                part["$ref"] = f"#/$defs/{tool}_{kind.lstrip('$')}_{rest}"
            case ["#" | "", *rest]:
                part["$ref"], needs_copy = "/".join(["#/$defs", tool, *rest]), True
    moved = {
        f"{tool}_{kind.lstrip('$')}_{name}": definition
        for kind in _DEFINITIONS
        if isinstance(schema.get(kind), dict)
        for name, definition in schema.pop(kind).items()
    }
    if needs_copy:
        moved[tool] = copy.deepcopy(schema)
    if moved:
        schema["$defs"] = moved


def _references(schema: Json) -> Iterator[Json]:
    """The parts of a schema that have a `$ref`."""
    unseen = [schema]
    while unseen:
        part = unseen.pop()
        if isinstance(part.get("$ref"), str):
            yield part
        for key, value in part.items():
            if key in _NAMED_SCHEMAS and isinstance(value, dict):
                unseen += dicts_in([*value.values()])
            elif key not in _VALUES:
                unseen += dicts_in(value if isinstance(value, list) else [value])
