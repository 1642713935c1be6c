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
_ASSIGNMENT = re.compile(r"(\s*[\w.-]+\s*=\s*)([^#]*?)\s*(#.*)?")
_MAX_LINE_MENDED = 1000
# Parsing takes time in proportion to the text's length, times the parts of a dotted key.
_MAX_DOTS = 200  # in a line
_MAX_PARSING = 2_000_000  # over all passes, of which each mended line needs one
_HUGE_NUMBER = re.compile(r"\b0[xob]\w{1000}")  # which Python reads, and then refuses to print
# No-break spaces, curly quotes and byte-order marks.
_TYPOGRAPHY = str.maketrans("\xa0\u201c\u201d\u2018\u2019", " \"\"''", "\ufeff")


def read_spec(path: Path) -> Spec:
    text = _read_text(path)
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


def _read_text(path: Path) -> str:
    try:
        source, text = read_text(path, 4 * MAX_SPEC_CHARACTERS + 4)  # 4 bytes each in UTF-32
    except BadInput as error:
        raise BadInput(f"cannot read spec {path}: {error}") from error
    if len(text) > MAX_SPEC_CHARACTERS:
        raise BadInput(f"spec {path} has more than the limit of {MAX_SPEC_CHARACTERS:,} characters")
    if not text.strip():
        raise BadInput(f"spec {path} is empty")
    for number, line in enumerate(text.translate(_TYPOGRAPHY).split("\n"), 1):
        where = f"spec {path}: line {number}"
        if source.is_garbled(line.partition("#")[0]):
            raise BadInput(f"{where}: it is not in UTF-8: save the file as UTF-8")
        if _num_dots(line) > _MAX_DOTS:
            raise BadInput(f"{where} has more than the limit of {_MAX_DOTS} dots")
        if _HUGE_NUMBER.search(line):
            raise BadInput(f"{where} has a number of more than 1,000 digits")
    return text


def _num_dots(line: str) -> int:
    return 0 if line.lstrip().startswith("#") else line.count(".")


def _parse(text: str) -> dict[str, Any]:
    """Only a line that TOML refuses is mended, so a sound file means just what TOML says."""
    lines = text.split("\n")
    mends_left = _MAX_PARSING // (len(text) * (1 + max(map(_num_dots, lines))))
    while True:
        try:
            table = tomllib.loads("\n".join(lines) + "\n")
            check_depth(table)
            return table
        except RecursionError as error:
            raise BadInput(f"it is nested more than {MAX_DEPTH} deep") from error
        except ValueError as error:
            at = re.search(r" \(at line (\d+), column \d+\)", str(error))
            if not at:
                is_toml = not isinstance(error, tomllib.TOMLDecodeError)
                raise BadInput(str(error) if is_toml else f"it is not TOML: {error}") from error
            index = int(at[1]) - 1
            mended = _mend(lines[index])
            was_mended = lines[index] != text.split("\n")[index]
            if mended == lines[index] or was_mended or not mends_left:
                shown = text.split("\n")[index].strip()[:80]
                raise BadInput(
                    f"line {at[1]}, {shown!r}, is not TOML: {str(error)[: at.start()].lower()}. "
                    'Write each key once, like devices = 8 or layouts = ["8A", "3P+5D"]'
                ) from error
            lines[index], mends_left = mended, mends_left - 1


def _mend(line: str) -> str:
    """Undo what word processors do to spaces and quotes, and quote a bare word."""
    line = line.translate(_TYPOGRAPHY)
    match = _ASSIGNMENT.fullmatch(line) if len(line) < _MAX_LINE_MENDED else None
    if not match or not re.fullmatch(r"[\w./~][\w./~:+-]*", match[2]):
        return line
    try:
        tomllib.loads(line)
    except tomllib.TOMLDecodeError:
        return f'{match[1]}"{match[2]}"'
    return line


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
    found = (i for i in range(start, len(lines)) if pattern.match(lines[i][:_MAX_LINE_MENDED]))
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
