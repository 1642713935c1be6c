"""Keeps Dynamo's parsers from making tool calls that the model did not write.

Those of JSON calls close an object that was cut short, so `"/srv/shop/old` becomes a call with
`"/srv/"`. Hermes's also takes any object in plain text that has a `name` for a call. Neither can
be turned off. So the router puts a mark into such JSON, which makes it invalid, and the gate takes
the mark out again. The mark is text without a token, so no count changes.
"""

import re
from collections import defaultdict

import msgspec
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from router.gate_note import MARK
from splitserve.parsers import CALL_CLOSE, CALL_OPEN, JSON_PARSERS, TAGGED_PARSERS
from splitserve.runtime.dynamo_adapter import Body, Send
from splitserve.runtime.requests import token_view

_PER_TOKEN = ("token_ids", "log_probs", "top_logprobs")
_AT_THE_END = ("finish_reason", "stop_reason", "engine_data")
_TAGS_AND_BRACES = re.compile(rf"{CALL_OPEN}|{CALL_CLOSE}|</think>|\{{")
_OBJECT_START = re.compile(rb'\{\s*"')


def guard_calls(parser: str | None, tokenizer: Tokenizer, body: Body, send: Send) -> Send:
    """Where the chunks of a request go whose model is free to call tools or not."""
    if parser not in JSON_PARSERS:
        return send
    stops = body["stop_conditions"]
    hidden = {*(stops.get("stop_token_ids_hidden") or ()), *(stops.get("stop_token_ids") or ())}
    choices: defaultdict[int, _Choice] = defaultdict(
        lambda: _Choice(tokenizer, stops.get("stop") or [], hidden, parser in TAGGED_PARSERS)
    )
    if num_answered := body.get("num_answered"):  # through a router that died
        choices[0].places_to_mark(list(token_view(body["token_ids"])[-num_answered:]), False)

    def send_marked(chunk: Body) -> None:
        choice, start = choices[chunk["index"]], 0
        for end in choice.places_to_mark(chunk["token_ids"], "finish_reason" in chunk):
            part = {key: value for key, value in chunk.items() if key not in _AT_THE_END}
            if end > start:
                send(part | _tokens_of(chunk, slice(start, end)))
            send({"token_ids": [], "text": MARK, "index": chunk["index"]})
            start = end
        send(chunk | _tokens_of(chunk, slice(start, None)) if start else chunk)

    return send_marked


def _tokens_of(chunk: Body, part: slice) -> Body:
    return {key: chunk[key][part] for key in _PER_TOKEN if chunk.get(key)}


class _Choice:
    """Follows one answer's text as the frontend will see it."""

    def __init__(
        self, tokenizer: Tokenizer, stops: list[str], stop_ids: set[int], needs_tags: bool
    ) -> None:
        self._tokenizer, self._decoder = tokenizer, DecodeStream(skip_special_tokens=False)
        self._stops, self._stop_ids, self._needs_tags = stops, stop_ids, needs_tags
        self._overlap = max(map(len, [CALL_CLOSE, *stops]))
        self._pieces: list[str] = []
        self._tail = ""  # the end of the text, in which a tag or a stop string may have begun
        self._is_in_tags = self._has_ended = False

    def places_to_mark(self, token_ids: list[int], is_last: bool) -> list[int]:
        """How many of these tokens come before each mark."""
        places: list[int] = []
        for place, token_id in enumerate(token_ids):
            if self._has_ended:
                return places
            if token_id in self._stop_ids:
                return places + self._end(place, "".join(self._pieces))
            piece = self._decoder.step(self._tokenizer, token_id) or ""
            self._pieces.append(piece)
            recent, num_old = self._tail + piece, len(self._tail)
            self._tail = recent[-self._overlap :]
            if found := [recent.index(stop) for stop in self._stops if stop in recent]:
                text = "".join(self._pieces)
                return places + self._end(place, text[: min(found) - len(recent)])
            if self._needs_tags and self._opens_plain_object(recent, num_old):
                places.append(place + 1)
        if is_last and not self._has_ended:
            places += self._end(len(token_ids), "".join(self._pieces))
        return places

    def _opens_plain_object(self, recent: str, num_old: int) -> bool:
        is_plain = False
        for match in _TAGS_AND_BRACES.finditer(recent):
            if match.end() <= num_old:
                continue
            if match[0] == "{":
                is_plain |= not self._is_in_tags
            else:
                self._is_in_tags = match[0] == CALL_OPEN
        return is_plain

    def _end(self, place: int, text: str) -> list[int]:
        self._has_ended = True
        return [place] if _ends_inside_an_object(text.encode()) else []


def _ends_inside_an_object(text: bytes) -> bool:
    view, start = memoryview(text), 0
    while match := _OBJECT_START.search(text, start):
        try:
            msgspec.json.decode(view[match.start() :], type=msgspec.Raw)
        except RecursionError:
            return True
        except msgspec.DecodeError as error:
            place = re.search(r"\(byte (\d+)\)", str(error))
            if place is None:  # the input was truncated
                return True
            # After a whole object, go on past it. Else the last brace may have begun a true one.
            end = match.start() + int(place[1])
            is_whole = "trailing characters" in str(error)
            start = end - 1 if is_whole else max(text.rfind(b"{", 0, end), match.start() + 1)
        else:
            break
    return False
