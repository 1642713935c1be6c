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
_NARROW = ["utf_8", WINDOWS_1252]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_MOST_MESS = 0.7  # the library's default is meant for prose, and turns down code and tables
_PART_BYTES = 2**20
_FENCE = "```"
# Western text has its accents one or two at a time. Other legacy encodings have long runs.
_NOT_WESTERN = re.compile(r"[^\0-\x7f]{3}")
_LAST_UTF_8_CHARACTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]{0,3}\Z")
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


def read_text(path: Path, max_bytes: int) -> tuple["TextFile", str]:
    """A whole file. Its errors do not name it."""
    try:
        check_size(path, max_bytes)
        source = text_file(path)
        with source.open() as file:
            return source, file.read()
    except UnicodeError as error:
        raise undecodable(source) from error
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(getattr(error, "strerror", None) or str(error)) from error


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

    def is_garbled(self, text: str) -> bool:
        """A mostly English file passes for Windows-1252, whatever its few other words are in."""
        return self.encoding == WINDOWS_1252 and bool(_NOT_WESTERN.search(text))


def text_file(path: Path) -> TextFile:
    """The encoding is that of a part, so reading the rest may raise UnicodeDecodeError."""
    part = _telling_part(path)
    allowed = _NARROW + _WIDE if b"\0" in part else _NARROW
    matches = from_bytes(
        part, cp_isolation=allowed, threshold=_MOST_MESS, preemptive_behaviour=False
    )
    found = [match.encoding for match in matches]
    if not found:
        raise undecodable(TextFile(path, "utf-8"))
    return TextFile(path, "utf-8-sig" if "utf_8" in found else found[0])


def undecodable(source: TextFile) -> BadInput:
    with io.TextIOWrapper(open_bytes(source.path), source.encoding, errors="replace") as text:
        line = 1
        while part := text.read(_PART_BYTES):
            sound, found, _ = part.partition("\ufffd")
            line += sound.count("\n")
            if found:
                break
        else:
            line = 1
    return BadInput(f"line {line}: it is not in UTF-8: save the file as UTF-8")


def _telling_part(path: Path) -> bytes:
    """The first part that is not plain ASCII, or else the last."""
    part = b""
    with open_bytes(path) as file:
        while part.isascii() and b"\0" not in part and (following := file.read(_PART_BYTES)):
            part = following
        pieces = [part]
        while not pieces[-1][-2:].isascii():  # it may end inside a character
            pieces.append(file.read(4096))
            if len(pieces) > 256:
                pieces[-1] = _LAST_UTF_8_CHARACTER.sub(b"", pieces[-1])
                break
    return b"".join(pieces)
