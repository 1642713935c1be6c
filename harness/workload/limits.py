"""How much a workload file may hold. docs/workloads.md states these."""

from splitserve.errors import BadInput

MAX_FILE_BYTES = 2**29  # unpacked; MLPerf's largest file, cnn_eval.json, is about half of it
MAX_ROWS = 2_000_000
MAX_PROMPTS = 200_000
MAX_CHARACTERS = 64_000_000  # of all the text that is tokenized
MAX_TOKEN_IDS = 64_000_000


def check_limit(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise BadInput(f"it has more than the limit of {limit:,} {what}: use a part of it")
