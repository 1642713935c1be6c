"""Text as editors and spreadsheets save it, gzipped or not."""

import codecs
import gzip
import io
from pathlib import Path

_BOMS = (  # UTF-32's mark starts with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FENCE = "```"


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    return gzip.open(path) if is_gzipped(path) else path.open("rb")


def encoding_of(head: bytes) -> str:
    for bom, encoding in _BOMS:
        if head.startswith(bom):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8 + 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def open_text(path: Path) -> io.TextIOBase:
    """Lines end in `\\n`. A byte that is not UTF-8 is kept as a surrogate: see `is_damaged`."""
    with open_bytes(path) as file:
        encoding = encoding_of(file.read(4096))
    errors = "surrogateescape" if encoding == "utf-8-sig" else "replace"
    text = io.TextIOWrapper(open_bytes(path), encoding, errors)
    fenced = text.read(len(_FENCE)) == _FENCE
    text.seek(0)
    if not fenced:
        return text
    with text:  # copied from a README; the fence's lines are left blank, to keep line numbers
        text.readline()
        return io.StringIO("\n" + text.read().rstrip().removesuffix(_FENCE))


def is_damaged(text: str) -> bool:
    """Whether text holds bytes that were not UTF-8, or half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False
