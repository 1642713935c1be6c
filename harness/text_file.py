"""Text as editors and spreadsheets save it, gzipped or not."""

import gzip
import io
import re
import stat
import unicodedata
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from charset_normalizer import from_bytes

from splitserve.errors import BadInput

WINDOWS_1252 = "cp1252"
_READ = ("utf_8", "utf_32", "utf_16", WINDOWS_1252)  # the two wide ones by their byte-order mark
# Nearly any bytes pass for Windows-1252, so the library is given others that may fit them better.
_REFUSED = ("cp1251", "gb2312")
_MOST_MESS = 0.7  # the library's default is meant for prose, and turns down code and tables
_PART_BYTES = 2**20
_FENCE = "```"
_MANY_MARKS = re.compile(r"([^\w\0-\x7f]{100})")  # symbols, which include combining accents


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    return gzip.open(path) if is_gzipped(path) else path.open("rb")


def check_size(path: Path, max_bytes: int) -> None:
    """Refuse what has no end, or is larger than `max_bytes`, packed or unpacked."""
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise BadInput("it is a folder, a pipe or a device: give a file")
    too_large = f"it has more than the limit of {max_bytes:,} bytes"
    if found.st_size > max_bytes:
        raise BadInput(too_large)
    if is_gzipped(path) or not found.st_size:  # the files in /proc do not tell their size
        with open_bytes(path) as file:
            while file.read(_PART_BYTES):
                if file.tell() > max_bytes:
                    raise BadInput(f"{too_large} when unpacked")


def read_text(path: Path, max_bytes: int) -> str:
    try:
        check_size(path, max_bytes)
        with text_file(path).open() as file:
            return file.read()
    except (BadInput, OSError, EOFError, zlib.error) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from error


def normalized(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Python sorts a run of accents in quadratic time, so a long one is taken in pieces."""
    pieces = [text] if text.isascii() else _MANY_MARKS.split(text)
    return "".join(unicodedata.normalize(form, piece) for piece in pieces)


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    def open(self) -> io.TextIOBase:
        """Lines end in `\\n`."""
        text = io.TextIOWrapper(open_bytes(self.path), self.encoding)
        fenced = text.read(len(_FENCE)) == _FENCE and text.read(_PART_BYTES)
        if not fenced or len(fenced) == _PART_BYTES:
            text.seek(0)
            return text
        with text:  # copied from a README; the fence's lines are left blank, to keep line numbers
            return io.StringIO("\n" + fenced.partition("\n")[2].rstrip().removesuffix(_FENCE))


def text_file(path: Path) -> TextFile:
    with open_bytes(path) as file:
        content = file.read()
    matches = from_bytes(
        content, cp_isolation=[*_READ, *_REFUSED], threshold=_MOST_MESS, preemptive_behaviour=False
    )
    likeliest = [m for m in matches if m.encoding == "utf_8" or m.chaos <= matches[0].chaos]
    for name in _READ:
        if any(name in match.could_be_from_charset for match in likeliest):
            return TextFile(path, "utf-8-sig" if name == "utf_8" else name)
    line = content.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
    raise BadInput(f"line {line}: it is not in UTF-8: save the file as UTF-8")
