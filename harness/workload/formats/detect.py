"""Which reader a file needs. Content decides where it can, since names mislead."""

import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from harness.text_file import WINDOWS_1252, TextFile, check_size, open_bytes, text_file
from harness.workload.columns import Batch, Chosen
from harness.workload.formats.delimited import find_header, read_delimited
from harness.workload.formats.json_files import read_json_file
from harness.workload.formats.plain_text import prompt_lines
from harness.workload.formats.records import batches_of, in_batches
from harness.workload.limits import (
    MAX_FILE_BYTES,
    MAX_FILES,
    MAX_FOLDER_BYTES,
    MAX_ROWS,
    check_limit,
    check_lines,
)
from harness.workload.matching import NoRequests, recognise
from splitserve.errors import BadInput

_NOT_READ = {
    b"PK\x03\x04": "it is a spreadsheet or a zip archive: save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "it is a spreadsheet: save it as CSV",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd: unpack it, or use gzip",
    b"\xfd7zXZ": "it is compressed with xz: unpack it, or use gzip",
    b"BZh91AY": "it is compressed with bzip2: unpack it, or use gzip",
    b"version https://git-lfs": "it is a Git LFS pointer: fetch the data with `git lfs pull`",
}
_MOST_FILE_NOTES = 4
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*\{)')
_NUMBERS_ONLY = re.compile(r"[\d\s,;:.|-]+")


def read_batches(path: Path, chosen: Chosen, notes: list[str]) -> Iterator[Batch]:
    num_rows = 0
    for batch in (_of_folder if path.is_dir() else _of_file)(path, chosen, notes):
        size = len(next(iter(batch.values())).cells)
        num_rows += size
        check_limit(num_rows, MAX_ROWS, "rows")
        if size:
            yield batch
    if not num_rows:
        raise BadInput("it has no requests")


def _of_folder(folder: Path, chosen: Chosen, notes: list[str]) -> Iterator[Batch]:
    """Agents keep a file for each session: Weka's in JSON, and transcripts in JSON Lines."""
    found = [*islice(folder.rglob("*"), MAX_FILES + 1)]
    check_limit(len(found), MAX_FILES, "files")
    for suffix in (".jsonl", ".json"):  # beside transcripts, JSON files hold settings
        if paths := [
            p for p in found if p.name.removesuffix(".gz").endswith(suffix) and p.is_file()
        ]:
            break
    else:
        raise BadInput("it is a folder without .jsonl or .json files: give a file")
    check_limit(sum(path.stat().st_size for path in paths), MAX_FOLDER_BYTES, "bytes")
    notes.append(f"The folder's {len(paths):,} {suffix} files are read as one log.")
    for path in sorted(paths):
        name, own_notes = path.relative_to(folder), list[str]()
        try:
            for batch in _of_file(path, chosen, own_notes):
                yield {f: replace(each, unit=f"{name} {each.unit}") for f, each in batch.items()}
        except NoRequests:
            own_notes.append("Left out, since it has no column of prompts or of their lengths.")
        except BadInput as error:
            raise BadInput(f"{name}: {error}") from error
        notes += [f"{name}: {note}" for note in own_notes if len(notes) < _MOST_FILE_NOTES]


def _of_file(path: Path, chosen: Chosen, notes: list[str]) -> Iterator[Batch]:
    try:
        check_size(path, MAX_FILE_BYTES)
        yield from _reader(path, chosen, notes)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise BadInput(f"it is a damaged gzip file: {error}") from error
    except OSError as error:
        raise BadInput(f"it cannot be read: {error.strerror or error}") from error


def _reader(path: Path, chosen: Chosen, notes: list[str]) -> Iterator[Batch]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with open_bytes(path) as file:
        head = file.read(4096)
    if not head.strip():
        return iter(())
    if head.startswith(b"PAR1"):
        from harness.workload.formats.parquet import read_parquet

        return read_parquet(path, chosen, notes)
    for magic, why in _NOT_READ.items():
        if head.startswith(magic):
            raise BadInput(why)
    if re.match(rb"\x80[\x02-\x05]", head) or suffix in (".pkl", ".pickle"):
        from harness.workload.formats.pandas_pickle import read_pickle

        return read_pickle(path, chosen, notes)
    source = text_file(path)
    if source.encoding == WINDOWS_1252:
        notes.append(f"{path.name} is not in UTF-8, and was read as Windows-1252.")
    return _text_reader(source, suffix, chosen, notes)


def _text_reader(
    source: TextFile, suffix: str, chosen: Chosen, notes: list[str]
) -> Iterator[Batch]:
    with source.open() as file:
        text = file.read(4096)
    if len(re.findall(r"[\x00-\x08\x0e-\x19]", text)) > max(4, len(text) // 50):
        raise BadInput("it is not Parquet, a pickle or text in UTF-8: save text as UTF-8")
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        return read_json_file(source, chosen, notes)
    if suffix in (".csv", ".tsv") or chosen or _is_table(source) or _NUMBERS_ONLY.fullmatch(text):
        return read_delimited(source, chosen, notes)
    check_lines(source, row_a_line=True)
    return batches_of(in_batches(prompt_lines(source, text)), "line", chosen, notes)


def _is_table(source: TextFile) -> bool:
    header = find_header(source, {})
    return header is not None and len(recognise(header.names, {})) > 1
