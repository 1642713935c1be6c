"""How much one request may ask of the frontend, which every other stream passes through.

Parsing and tokenizing take up to a few hundred bytes of memory for each value or token, so these
are counted first. The limits are far above any request that fits the model's context.
"""

from collections.abc import Iterator

from router.http.chat_messages import Json
from router.http.prompt_format import PromptFormat
from splitserve.errors import BadInput, ContextFull

# Dynamo takes no more tools, but only says so once the gate has worked through them.
MAX_ITEMS = {"tools": 1536, "messages": 16_384, "input": 16_384, "stop_token_ids": 1024}
MAX_STOP_LENGTH = 4096
_BYTES_PER_TOKEN = 64  # far more than text needs, even with every character escaped
_PIECE_LENGTH = 2**15


def max_body_bytes(max_seq_len: int) -> int:
    return 2**20 + max_seq_len * _BYTES_PER_TOKEN


def max_tokens_of_text(max_seq_len: int) -> int:
    """Not all of a request's text is its prompt: there are schemas, and thoughts left out."""
    return max_seq_len + 2**18


def check_values(body: bytes, max_seq_len: int) -> None:
    """Before parsing. Commas in text count too, but those are tokens."""
    most = max_tokens_of_text(max_seq_len)
    if len(body) > most and sum(map(body.count, (b",", b"[", b"{"))) > most:
        raise ContextFull(max_seq_len, f"the request has over {most:,} values")


def check_lists(request: Json) -> None:
    for name, most in MAX_ITEMS.items():
        if isinstance(request.get(name), list) and len(request[name]) > most:
            raise BadInput(f"{name} has {len(request[name]):,} items, over the limit of {most:,}")
    stops = request.get("stop")
    for stop in stops if isinstance(stops, list) else [stops]:
        if isinstance(stop, str) and len(stop) > MAX_STOP_LENGTH:
            raise BadInput(f"a stop string is over the limit of {MAX_STOP_LENGTH:,} characters")


def check_text(request: Json, num_bytes: int, prompts: PromptFormat, max_seq_len: int) -> None:
    """Count in pieces, and stop early. Dynamo would tokenize all of it at once."""
    most = max_tokens_of_text(max_seq_len)
    if num_bytes <= most:  # no token is shorter than a byte
        return
    text, count = "\n".join(_texts(request)), 0
    for start in range(0, len(text), _PIECE_LENGTH):
        count += prompts.count_tokens(text[start : start + _PIECE_LENGTH])
        if count > most:
            raise ContextFull(max_seq_len, f"the request's text has over {most:,} tokens")


def _texts(request: Json) -> Iterator[str]:
    unseen: list[object] = [request]
    while unseen:
        value = unseen.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            unseen += (*value, *value.values())
        elif isinstance(value, list):
            try:
                sum(value)  # token ids are passed over at C's speed
            except (TypeError, OverflowError):
                unseen += value
