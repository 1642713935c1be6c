"""A small OpenAI-compatible server on loopback, with the habits and faults of real ones."""

import asyncio
import json
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise

from aiohttp import web

BLOCK_TOKENS = 10
OPENAI_FIELDS = {"model", "prompt", "max_tokens", "temperature", "stream", "stream_options"}


@dataclass
class Mock:
    dialect: str = "dynamo"  # or vllm, trtllm, llamacpp, text-only, bare
    model: str = "mock"
    api_key: str | None = None
    prefill_s: float = 0.0
    token_s: float = 0.0
    serial: bool = False  # one prefill at a time, which gives the server a capacity
    tokens_a_chunk: int = 1
    answer: list[int] | None = None  # to every prompt, in place of one of `max_tokens`
    faults: dict[int, str] = field(default_factory=dict)  # by the number of the request
    base: str = "/v1"
    routes: tuple[str, ...] = ("/completions",)
    root: str | None = None  # the checkpoint, if `model` is an alias
    limit_field: str = "max_tokens"
    most_open: int | None = None  # beyond which it answers 429
    cached_prefill_s: float | None = None  # of a prompt seen before; the usage does not say so
    heeds_salt: bool = False
    reports_hits: bool = False  # of a cache of every prompt and answer
    held: list[tuple] = field(default_factory=list)  # by that cache, each after its salt
    starts_with_special: bool = False  # a token that has no text unless that is asked for
    usage_delay_s: float = 0.0
    delta: Callable[[str], dict] = lambda text: {"content": text}  # how a chat chunk holds its text
    keep_alives: tuple[dict, ...] = ()  # deltas that are sent before the prefill
    count_prompt: Callable = len  # its tokenizer and chat template
    kept_prompt_tokens: int = 10**9  # it drops the rest in silence
    prompt_token_s: float = 0.0
    most_answer_tokens: int = 10**9
    usage: Callable[[dict], dict] = lambda usage: usage  # what it makes of the true one
    # A proxy lets so many events through, and then holds the rest until it has so many bytes.
    unbuffered_events: int = 0
    buffer_bytes: int = 0
    seen: set[tuple] = field(default_factory=set)
    url: str = ""
    requests: list[dict] = field(default_factory=list)  # but for the client's two-token probes
    arrivals_s: list[float] = field(default_factory=list)
    num_open: int = 0
    peak_open: int = 0


def answer_to(prompt, count):
    return [40 + (sum(prompt) + 7 * position) % 50 for position in range(count)]


def prompt_of(body):
    return body["messages"][0]["content"] if "messages" in body else body["prompt"]


def first_block(body):
    """What a prefix cache knows a prompt by: eight tokens, which have up to five letters each."""
    prompt = prompt_of(body)
    return prompt[:40] if isinstance(prompt, str) else tuple(prompt[:8])


def num_equal(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _num_cached(mock, salted):
    longest = max((num_equal(salted, each) - 1 for each in mock.held), default=0)
    return max(longest, 0) // BLOCK_TOKENS * BLOCK_TOKENS


def _refusal(mock, body):
    if mock.limit_field not in body:
        return f"give {mock.limit_field}"
    extra = set(body) - OPENAI_FIELDS - {"ignore_eos"}
    if mock.dialect == "trtllm" and extra - {"detokenize"}:
        return "Extra inputs are not permitted"
    if mock.dialect == "text-only" and not isinstance(prompt_of(body), str):
        return "prompt must be a string"
    return None


def _chunk(mock, body, ids, finish_reason, is_first):
    is_hidden = is_first and mock.starts_with_special and body.get("skip_special_tokens", True)
    text = "" if is_hidden else "w " * len(ids)
    choice = {"index": 0, "finish_reason": finish_reason}
    choice |= {"delta": mock.delta(text)} if "messages" in body else {"text": text}
    chunk = {"choices": [choice]}
    if mock.dialect == "dynamo" and "nvext" in body:
        chunk["nvext"] = {"completion_token_ids": ids}
    if mock.dialect == "vllm" and body.get("return_token_ids"):
        choice["token_ids"] = ids
    if mock.dialect == "trtllm" and body.get("detokenize") is False:
        choice |= {"token_ids": ids, "text": ""}
    return chunk


async def _stream(mock, request, body, fault, prefill_slot):
    async def send(event):
        nonlocal num_events
        num_events += 1
        held.append(f"data: {json.dumps(event)}\n\n".encode())
        if num_events <= mock.unbuffered_events or sum(map(len, held)) >= mock.buffer_bytes:
            await flush()

    async def flush():
        while held:
            await response.write(held.pop(0))

    held, num_events = [], 0
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    if "messages" in body:
        await send({"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
        for delta in mock.keep_alives:
            await send({"choices": [{"index": 0, "delta": delta}]})
    prompt = prompt_of(body)
    num_prompt_tokens = min(mock.count_prompt(prompt), mock.kept_prompt_tokens)
    salt = body.get("cache_salt") if mock.heeds_salt else None
    block = salt, first_block(body)
    num_cached = _num_cached(mock, (salt, *prompt)) if mock.reports_hits else 0
    is_cached = mock.cached_prefill_s is not None and block in mock.seen
    mock.seen.add(block)
    async with prefill_slot if mock.serial else nullcontext():
        prefill_s = mock.prefill_s + mock.prompt_token_s * num_prompt_tokens
        await asyncio.sleep(mock.cached_prefill_s if is_cached else prefill_s)
    count = 1 if fault == "one token" else body[mock.limit_field]
    ids = mock.answer or answer_to(prompt.encode() if isinstance(prompt, str) else prompt, count)
    finish_reason = "stop" if len(ids) < count else "length"
    ids = ids[: min(count, mock.most_answer_tokens)]
    count = len(ids)
    if mock.reports_hits:
        mock.held.append((salt, *prompt, *ids))
    starts = [0, *range(1, count, mock.tokens_a_chunk), count]
    for start, end in pairwise(starts):
        if start and mock.token_s:
            await asyncio.sleep(mock.token_s * (end - start))
        await send(
            _chunk(mock, body, ids[start:end], finish_reason if end == count else None, not start)
        )
        if fault == "cut":
            return response
        if fault == "error event":
            await send({"error": {"message": "the worker died"}})
        while fault == "stall":
            await response.write(b": still here\n\n")
            await asyncio.sleep(0.1)
    if mock.dialect != "bare":
        cached = {"cached_tokens": 8 if fault == "cached" else num_cached}
        usage = {"completion_tokens": count, "prompt_tokens_details": cached}
        usage["prompt_tokens"] = num_prompt_tokens
        await asyncio.sleep(mock.usage_delay_s if count > 2 else 0)
        await send({"choices": [], "usage": mock.usage(usage)})
    await flush()
    await response.write(b"data: [DONE]\n\n")
    return response


def _application(mock):
    prefill_slot = asyncio.Lock()

    @web.middleware
    async def check_key(request, handler):
        if mock.api_key and request.headers.get("Authorization") != f"Bearer {mock.api_key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        return await handler(request)

    async def models(_):
        return web.json_response(
            {"data": [{"id": mock.model, "owned_by": mock.dialect, "root": mock.root}]}
        )

    async def completions(request):
        body = await request.json()
        if refusal := _refusal(mock, body):
            return web.json_response({"message": refusal}, status=400)
        fault = None
        if body[mock.limit_field] != 2:
            fault = mock.faults.get(len(mock.requests))
            mock.requests.append(body)
            mock.arrivals_s.append(time.monotonic())
        if mock.most_open and mock.num_open >= mock.most_open:
            fault = "429"
        if fault and fault.isdigit():
            echo = request.headers.get("Authorization", "")
            return web.json_response({"error": {"message": f"no {echo}"}}, status=int(fault))
        mock.num_open += 1
        mock.peak_open = max(mock.peak_open, mock.num_open)
        try:
            return await _stream(mock, request, body, fault, prefill_slot)
        except ConnectionError:
            return web.Response()
        finally:
            mock.num_open -= 1

    application = web.Application(middlewares=[check_key])
    application.add_routes([web.get(f"{mock.base}/models", models)])
    application.add_routes([web.post(mock.base + route, completions) for route in mock.routes])
    return application


@contextmanager
def serving(**settings):
    mock, loop = Mock(**settings), asyncio.new_event_loop()
    runner = web.AppRunner(
        _application(mock), access_log=None, handler_cancellation=True, shutdown_timeout=0.1
    )
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start())
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield mock
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
