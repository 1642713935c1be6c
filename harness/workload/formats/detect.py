"""Which reader a file needs. Content decides where it can, since names mislead."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from harness.text_file import WINDOWS_1252, TextFile, check_size, open_bytes, text_file
from harness.workload.columns import Batch, Chosen, recognise
from harness.workload.formats.delimited import find_header, read_delimited
from harness.workload.formats.json_files import read_json_file
from harness.workload.formats.records import batches_of
from harness.workload.limits import MAX_FILE_BYTES, MAX_ROWS, check_limit, check_lines, lines_of
from splitserve.errors import BadInput

_NOT_READ = {
    b"PK\x03\x04": "it is a spreadsheet or a zip archive: save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "it is a spreadsheet: save it as CSV",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd: unpack it, or use gzip",
    b"\xfd7zXZ": "it is compressed with xz: unpack it, or use gzip",
    b"BZh91AY": "it is compressed with bzip2: unpack it, or use gzip",
    b"version https://git-lfs": "it is a Git LFS pointer: fetch the data with `git lfs pull`",
}
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*\{)')
_NUMBERS_ONLY = re.compile(r"[\d\s,;:.|-]+")


def read_batches(path: Path, chosen: Chosen, notes: list[str]) -> Iterator[Batch]:
    num_rows = 0
    try:
        check_size(path, MAX_FILE_BYTES)
        for batch in _reader(path, chosen, notes):
            size = len(next(iter(batch.values())).cells)
            num_rows += size
            check_limit(num_rows, MAX_ROWS, "rows")
            if size:
                yield batch
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise BadInput(f"it is a damaged gzip file: {error}") from error
    except OSError as error:
        raise BadInput(f"it cannot be read: {error.strerror or error}") from error
    if not num_rows:
        raise BadInput("it has no requests")


def _reader(path: Path, chosen: Chosen, notes: list[str]) -> Iterator[Batch]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with open_bytes(path) as file:
        head = file.read(4096)
    if not head.strip():
        return iter(())
    if head.startswith(b"PAR1"):
        from harness.workload.formats.parquet import read_parquet

        return read_parquet(path, chosen)
    for magic, why in _NOT_READ.items():
        if head.startswith(magic):
            raise BadInput(why)
    if re.match(rb"\x80[\x02-\x05]", head) or suffix in (".pkl", ".pickle"):
        from harness.workload.formats.pandas_pickle import read_pickle

        return read_pickle(path, chosen)
    source = text_file(path)
    if source.encoding == WINDOWS_1252:
        notes.append(f"{path.name} is not in UTF-8, and was read as Windows-1252.")
    return _text_reader(source, suffix, chosen)


def _text_reader(source: TextFile, suffix: str, chosen: Chosen) -> Iterator[Batch]:
    with source.open() as file:
        text = file.read(4096)
    if len(re.findall(r"[\x00-\x08\x0e-\x19]", text)) > max(4, len(text) // 50):
        raise BadInput("it is not Parquet, a pickle or text in UTF-8: save text as UTF-8")
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        return read_json_file(source, chosen)
    if suffix in (".csv", ".tsv") or chosen or _is_table(source) or _NUMBERS_ONLY.fullmatch(text):
        return read_delimited(source, chosen)
    check_lines(source, row_a_line=True)
    return batches_of(_prompt_lines(source), "line", chosen)


def _is_table(source: TextFile) -> bool:
    header = find_header(source, {})
    return header is not None and len(recognise(header.names, {})) > 1


def _prompt_lines(source: TextFile) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines_of(source), 1):
        if line.strip():
            yield number, line.removesuffix("\n")
