"""From a client's request to one request for each of its `n` choices.

Choices are separate requests to the workers, since no engine's hand-off carries several. So each
is routed, and moved after a failure, by itself.
"""

import asyncio
import functools

from router.gate_note import apply_gate_note
from router.request_flow import serve_request
from router.state import RouterState
from router.thoughts import ThoughtCloser
from splitserve.engine.grammar import check_grammar
from splitserve.errors import BadInput
from splitserve.runtime.dynamo_adapter import Body, Send


async def serve_choices(
    state: RouterState, thoughts: ThoughtCloser, body: Body, send: Send
) -> None:
    note = apply_gate_note(body)
    options = body.get("sampling_options") or {}
    if guided := options.get("guided_decoding"):
        # An engine might take a bad schema for a failure of its own, or leave part of it out.
        try:
            await check_grammar(guided)
        except BadInput:
            state.counters.refusals["invalid"] += 1
            raise
        if note.closes_thought:
            send = thoughts.close(body, send)
    if (count := options.get("n") or 1) == 1:
        return await serve_request(state, body, send)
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
