"""A spec from its TOML file, forgiving of spelling where only one thing can be meant."""

import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from harness.models import PRESETS
from harness.text_file import read_text
from harness.workload.load import is_built_in
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import FORMAT, MAX_DEPTH, check_depth

MAX_SPEC_CHARACTERS = 100_000
_SINGULARS = {"layout": "layouts", "column": "columns"}
_ALSO_ENGINE_KEYS = (
    "backend",
    "max_batch_size",
    "max_num_tokens",
    "max_seq_len",
    "stream_interval",
)
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_MOST_DOTS = 200  # in a line: parsing a dotted key takes quadratic time
_HUGE_NUMBER = re.compile(r"\b0[xob]\w{1000}")  # which Python reads, and then refuses to print


def read_spec(path: Path) -> Spec:
    text = read_text(path, 4 * MAX_SPEC_CHARACTERS + 4)  # 4 bytes each in UTF-32
    try:
        table = _parse(text)
        if table.get("format", FORMAT) not in (FORMAT, str(FORMAT)):
            raise BadInput(
                f"it has format {table['format']}; this splitserve reads format {FORMAT}"
            )
        keys = _checked(table, Spec, text.split("\n"))
    except BadInput as error:
        raise BadInput(f"spec {path}: {error}") from error
    return _with_paths_from(msgspec.convert(keys, Spec), path.parent)


def _parse(text: str) -> dict[str, Any]:
    if len(text) > MAX_SPEC_CHARACTERS:
        raise BadInput(f"it has more than the limit of {MAX_SPEC_CHARACTERS:,} characters")
    if not text.strip():
        raise BadInput("it is empty")
    for number, line in enumerate(text.split("\n"), 1):
        if line.count(".") > _MOST_DOTS and not line.lstrip().startswith("#"):
            raise BadInput(f"line {number} has more than the limit of {_MOST_DOTS} dots")
        if _HUGE_NUMBER.search(line):
            raise BadInput(f"line {number} has a number of more than 1,000 digits")
    try:
        table = tomllib.loads(text + "\n")
        check_depth(table)
    except tomllib.TOMLDecodeError as error:
        raise BadInput(
            f"it is not TOML: {error}. Write each key once, with plain spaces and with text in "
            'straight quotes, like model = "llama2-70b", devices = 8 or ignore_eos = true'
        ) from error
    except RecursionError as error:
        raise BadInput(f"it is nested more than {MAX_DEPTH} deep") from error
    except ValueError as error:
        raise BadInput(str(error)) from error
    return table


def _checked(
    table: dict[str, Any], struct: type, lines: list[str], start: int = 0
) -> dict[str, Any]:
    """`table` with the struct's own spellings and types. It begins at line index `start`."""
    fields = {field.name: field for field in msgspec.structs.fields(struct)}
    checked: dict[str, Any] = {}
    for written, value in table.items():
        key = re.sub(r"[-\s]+", "_", written.strip().lower())
        key = _SINGULARS.get(key, key)
        index = _line_of(written, lines, start)
        where = f"line {index + 1}: "
        if key not in fields:
            raise BadInput(f"{where}unknown key {written!r}{_hint(key, struct)}")
        if key in checked:
            raise BadInput(f"{where}{key} is given twice")
        kind = fields[key].type
        if isinstance(value, dict) and isinstance(fields[key].default, msgspec.Struct):
            checked[key] = _checked(value, kind, lines, index)
            continue
        if key == "engine" and isinstance(value, dict):
            _refuse_strays(value, lines, index)
        expected = _bare(inspect.type_info(kind))
        try:
            checked[key] = msgspec.convert(_coerced(value, expected), kind, strict=False)
        except msgspec.ValidationError as error:
            reason = str(error).partition(" - at ")[0].replace("`", "").replace(" | null", "")
            if isinstance(expected, inspect.LiteralType):
                reason = f"choose from {', '.join(map(str, expected.values))}"
            raise BadInput(f"{where}{written} = {value!r:.80}: {reason.lower()}") from error
        try:
            for layout in checked[key] if key == "layouts" else ():
                parse_layout(layout)
        except BadInput as error:
            raise BadInput(f"{where}{error}") from error
    return checked


def _refuse_strays(engine: dict[str, Any], lines: list[str], start: int) -> None:
    """`[engine]` takes any key, so one of ours that is added below it would be lost unnoticed."""
    for key in engine:
        if _SINGULARS.get(key, key) in Spec.__struct_fields__ and key not in _ALSO_ENGINE_KEYS:
            raise BadInput(
                f"line {_line_of(key, lines, start) + 1}: {key} is no key of the engine: "
                "move it above the first [table]"
            )


def _line_of(key: str, lines: list[str], start: int) -> int:
    pattern = re.compile(rf"""[^#]*?(?<![\w-])["']?{re.escape(key)}["']?\s*[=.\]]""")
    found = (i for i in range(start, len(lines)) if pattern.match(lines[i][:1000]))
    return next(found, start)


def _hint(key: str, struct: type) -> str:
    names = [field.name for field in msgspec.structs.fields(struct)]
    if struct is not Spec and _SINGULARS.get(key, key) in Spec.__struct_fields__:
        return " in this table: move it above the first [table]"
    close = difflib.get_close_matches(key[:100], names, 1)
    return f"; did you mean {close[0]}?" if close else f"; the keys are {', '.join(names)}"


def _bare(kind: inspect.Type) -> inspect.Type:
    if isinstance(kind, inspect.Metadata):
        return _bare(kind.type)
    return _bare(kind.types[0]) if isinstance(kind, inspect.UnionType) else kind


def _coerced(value: Any, expected: inspect.Type) -> Any:
    if isinstance(expected, inspect.VarTupleType):
        if isinstance(value, dict):  # columns = {prompt = "question"}
            return [f"{key}={each}" for key, each in value.items()]
        return [each.strip() for each in value.split(",")] if isinstance(value, str) else value
    if not isinstance(value, str):
        return value
    value = value.strip()
    if isinstance(expected, inspect.LiteralType):
        return re.sub(r"[_\s]+", "-", value.lower())
    return _TRUTH.get(value.lower(), value) if isinstance(expected, inspect.BoolType) else value


def _with_paths_from(spec: Spec, folder: Path) -> Spec:
    """A relative path starts at the spec's folder; failing that, at the working directory."""

    def beside(name: str) -> str:
        # Not `resolve()`: a virtual environment's Python is a link that must stay one.
        places = [os.path.abspath(each / os.path.expanduser(name)) for each in (folder, Path())]
        return next(filter(os.path.exists, places), places[0])

    changes: dict[str, str] = {}
    for key in ("model", "checkpoint"):
        name = getattr(spec, key)
        if name and name.lower() in PRESETS and key == "model":
            changes[key] = name.lower()
        elif name and (name.startswith((".", "~")) or os.path.exists(beside(name))):
            changes[key] = beside(name)
    if spec.workload and not is_built_in(spec.workload):
        changes["workload"] = beside(spec.workload)
    if spec.calibration:
        changes["calibration"] = beside(spec.calibration)
    if spec.worker_python and "/" in spec.worker_python:
        changes["worker_python"] = beside(spec.worker_python)
    return msgspec.structs.replace(spec, **changes)
