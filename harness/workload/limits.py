"""How much a workload file may hold. docs/workloads.md states these."""

from harness.text_file import TextFile, open_bytes
from splitserve.errors import BadInput

MAX_FILE_BYTES = 2**29  # unpacked; MLPerf's largest file, cnn_eval.json, is about half of it
MAX_ROWS = 5_000_000
MAX_PROMPTS = 200_000
MAX_CHARACTERS = 64_000_000  # of all the text that is tokenized
MAX_TOKEN_IDS = 64_000_000
_LINES_AROUND_ROWS = 100  # a title, a header, a total


def check_limit(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise BadInput(f"it has more than the limit of {limit:,} {what}: use a part of it")


def check_lines(source: TextFile) -> None:
    """Refuse too long a file of a row a line at once, and not after parsing up to the limit."""
    with open_bytes(source.path) as file:
        num_lines = sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(2**20), b""))
    if num_lines > MAX_ROWS + _LINES_AROUND_ROWS:
        with source.open() as text:
            for count, _ in enumerate(filter(str.strip, text), 1):
                if count > MAX_ROWS + _LINES_AROUND_ROWS:
                    check_limit(count, MAX_ROWS, "rows")
