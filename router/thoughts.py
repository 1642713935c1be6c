"""Ends a thought that a chat template has opened, where the answer must follow a grammar.

Engines apply a grammar from the first token on. The model could then never write `</think>`, and
the frontend would take the whole answer for reasoning.
"""

from tokenizers import Tokenizer

from splitserve.runtime.dynamo_adapter import Body, Send
from splitserve.runtime.requests import token_view, with_tokens

_OPEN, _CLOSE = "<think>", "</think>"
_TAIL_TOKENS = 8  # of a prompt: enough for the opening tag and some whitespace


def close_thought(tokenizer: Tokenizer, body: Body, send: Send) -> Send:
    """The tag joins the prompt for the workers, and opens each choice for the frontend."""
    tail = list(token_view(body["token_ids"])[-_TAIL_TOKENS:])
    if not tokenizer.decode(tail, skip_special_tokens=False).rstrip().endswith(_OPEN):
        return send
    closing = tokenizer.encode(_CLOSE, add_special_tokens=False).ids
    body["token_ids"] = with_tokens(body["token_ids"], closing)
    begun: set[int] = set()

    def send_after_closing(chunk: Body) -> None:
        if chunk["index"] not in begun:
            begun.add(chunk["index"])
            send({"token_ids": closing, "index": chunk["index"]})
        send(chunk)

    return send_after_closing
