"""From a client's request to one request for each of its `n` choices.

Choices are separate requests to the workers, since no engine's hand-off carries several. So each
is routed, and moved after a failure, by itself.
"""

import asyncio
import functools

from tokenizers import Tokenizer

from router.call_guard import guard_calls
from router.gate_note import apply_gate_note
from router.request_flow import serve_request
from router.state import RouterState
from router.thoughts import close_thought
from splitserve.config.deployment import Deployment
from splitserve.config.engines import ENGINES
from splitserve.engine.grammar import GrammarChecker
from splitserve.errors import BadInput
from splitserve.parsers import parsers_of
from splitserve.runtime.dynamo_adapter import Body, Send
from splitserve.runtime.requests import token_chunk, token_view

# These bound the memory that one request takes: each choice has its own copy of the prompt, and
# the frontend keeps an answer that is not streamed.
MAX_PROMPT_TOKENS = 2**20
MAX_UNSTREAMED_ENTRIES = 2**18


class Choices:
    def __init__(self, state: RouterState) -> None:
        self._state = state
        self._parsers = parsers_of(state.deployment)
        self._tokenizer = Tokenizer.from_file(f"{state.deployment.checkpoint}/tokenizer.json")
        self._grammars = GrammarChecker()

    async def serve(self, body: Body, send: Send) -> None:
        note = apply_gate_note(body)
        if note.only_counts:
            send(token_chunk([], "stop"))
            return
        options = body.get("sampling_options") or {}
        count, guided = options.get("n") or 1, options.get("guided_decoding")
        try:
            if count > 1 and count * len(token_view(body["token_ids"])) > MAX_PROMPT_TOKENS:
                raise BadInput(f"n times the prompt is over {MAX_PROMPT_TOKENS:,} tokens")
            # An engine might take a bad schema for a failure of its own, or leave part of it out.
            if guided:
                check_has_grammars(self._state.deployment)
                await self._grammars.check(guided)
        except BadInput:
            self._state.counters.refusals["invalid"] += 1
            raise
        num_top = (body.get("output_options") or {}).get("logprobs")
        if not note.is_streamed and (num_top is not None or note.num_choices > 1):
            share = MAX_UNSTREAMED_ENTRIES * count // max(note.num_choices, count)
            send = _limited(share // (1 + (num_top or 0)), send)
        if note.may_call:
            send = guard_calls(self._parsers.tool_call, self._tokenizer, body, send)
        if guided and note.closes_thought and self._parsers.reasoning:
            send = close_thought(self._tokenizer, body, send)
        if count == 1:
            await serve_request(self._state, body, send)
        else:
            await _serve_each(self._state, body, send, count)


def check_has_grammars(deployment: Deployment) -> None:
    facts = ENGINES[deployment.backend]
    if not all(facts.has_grammars(group.engine) for group in deployment.groups):
        raise BadInput(
            "response_format, forced and strict tools and guided decoding are off with "
            "--speculation on this engine, where they may deadlock. Serve without it, or with "
            f"--engine {facts.risky_grammar_key}=xgrammar"
        )


async def _serve_each(state: RouterState, body: Body, send: Send, count: int) -> None:
    tasks = [
        asyncio.create_task(
            serve_request(state, _choice(body, index), functools.partial(_send_as, index, send))
        )
        for index in range(count)
    ]
    try:
        await asyncio.gather(*tasks)
    finally:  # one that is refused or fails ends them all
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(tasks)


def _limited(num_tokens: int, send: Send) -> Send:
    def send_within_limit(chunk: Body) -> None:
        nonlocal num_tokens
        num_tokens -= len(chunk["token_ids"])
        if num_tokens < 0:
            raise BadInput(
                f"this answer has over {MAX_UNSTREAMED_ENTRIES:,} tokens and top_logprobs in all: "
                "set stream, or ask for fewer"
            )
        send(chunk)

    return send_within_limit


def _choice(body: Body, index: int) -> Body:
    """Its id is like that of a prompt in a batch, which an idle deployment admits whole."""
    options = body["sampling_options"] | {"n": None}
    if options.get("best_of") == body["sampling_options"]["n"]:
        options["best_of"] = None
    if options.get("seed") is not None:
        options["seed"] ^= index
    return body | {"sampling_options": options, "request_id": f"{body.get('request_id')}-{index}"}


def _send_as(index: int, send: Send, chunk: Body) -> None:
    chunk["index"] = index
    send(chunk)
