"""What the worst single requests do to another client's stream, and to each process's memory.

`1P+1D` serves SmolLM2 with default settings, and then an emulated model with a context of 131,072
tokens. A plain stream runs beside each request. Its longest gap between two chunks is set beside
its longest gap alone, and memory is each process's peak over what it held before the request. The
KV pools are filled first: they are planned memory, which the system only hands over on first use.
"""

import asyncio
import contextlib
import itertools
import json
import sys
from pathlib import Path

import aiohttp

from benchmarks.table import Row, record
from splitserve.config.spec import DEFAULT_MODEL
from tests.serving.application import ANIMAL, format_of, user
from tests.serving.client import prompt_of
from tests.serving.cluster import cluster

CHAT, COMPLETIONS = "chat/completions", "completions"
LONG = {"backend": "emulated", "device": "h200", "devices": 2, "max_seq_len": 131_072}


def tools(count, num_fields, description="", **more):
    kinds = [{"type": "string"}, {"type": "integer", "minimum": 0}, {"enum": ["a", "bb", "ccc"]}]

    def tool(index):
        fields = {f"f{index}_{n}": kinds[n % 3] for n in range(num_fields)}
        parameters = {"type": "object", "properties": fields, "additionalProperties": False}
        function = {"name": f"t{index}", "description": description, "parameters": parameters}
        return {"type": "function", "function": function | more}

    return [*map(tool, range(count))]


def allowing(offered):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": offered}}
    return {"tools": offered, "tool_choice": choice}


def objects(count, width):
    def fields(k):
        return {f"p{k}_{n}": {"type": "string"} for n in range(width)}

    inner = {f"o{k}": {"type": "object", "properties": fields(k)} for k in range(count)}
    return format_of({"type": "object", "properties": inner})


def chain(length):
    groups = [range(start, start + 900) for start in range(0, length, 900)]
    links = {
        f"g{k}": {f"d{n}": {"$ref": f"#/$defs/g{(n + 1) // 900}/d{n + 1}"} for n in group}
        for k, group in enumerate(groups)
    }
    links[f"g{len(groups) - 1}"][f"d{groups[-1][-1]}"] = {"type": "null"}
    return format_of({"$ref": "#/$defs/g0/d0", "$defs": links})


def real_model_cases():
    words = [f"word {n} here" for n in range(30_000)]
    return {
        "15,000 tools, all allowed": (
            CHAT,
            allowing([{"function": {"name": f"t{n}"}} for n in range(15_000)]),
        ),
        "1,536 tools, all allowed": (CHAT, allowing(tools(1536, 0))),
        "60 tools, required": (CHAT, {"tools": tools(60, 4), "tool_choice": "required"}),
        "`a{300000}`, n 8": (CHAT, {"guided_regex": "a{300000}", "n": 8}),
        "`a{100000}`, n 32": (CHAT, {"guided_regex": "a{100000}", "n": 32}),
        "An explosive pattern": (CHAT, {"guided_regex": "(.*a.{200}){20}", "max_tokens": 300}),
        "The same, n 128": (CHAT, {"guided_regex": "(.*a.{200}){20}", "n": 128}),
        "A pattern of 400 kB": (
            CHAT,
            {"guided_regex": "|".join(f".*{w}.*" for w in words[:20_000])},
        ),
        "30,000 choices, n 7": (CHAT, {"guided_choice": words, "n": 7}),
        "A small schema, n 128": (
            CHAT,
            {"response_format": format_of(ANIMAL), "n": 128, "max_tokens": 40},
        ),
        "A schema of 70 kB, n 16": (CHAT, {"response_format": objects(100, 25), "n": 16}),
        "A schema of 9,000 fields, n 16": (CHAT, {"response_format": objects(9, 1000), "n": 16}),
        "A schema of 1,000 fields, n 128": (CHAT, {"response_format": objects(1, 1000), "n": 128}),
        "A chain of 9,900 references": (CHAT, {"response_format": chain(9900)}),
        "n 128 with top_logprobs": (
            CHAT,
            {"n": 128, "logprobs": True, "top_logprobs": 20, "presence_penalty": 1, "top_p": 0.9},
        ),
        "A prompt that fills the context": (COMPLETIONS, {"prompt": prompt_of(8000)}),
        "A body of digits": (CHAT, {"messages": [user("1" * 1_500_000)]}),
        "The most digits that are tokenized": (CHAT, {"messages": [user("1" * 270_000)]}),
    }


def long_context_cases():
    turns = [user("a"), {"role": "assistant", "content": "b"}] * 8192
    return {
        "500 tools of 200 bytes each": (CHAT, {"tools": tools(500, 1, "Does a thing.")}),
        "16,384 messages": (CHAT, {"messages": turns}),
        "A body of digits": (CHAT, {"messages": [user("1" * 9_000_000)]}),
        "The most digits that are tokenized": (CHAT, {"messages": [user("1" * 390_000)]}),
        "A body of empty lists": (CHAT, {"metadata": {"a": [[]] * 2_200_000}}),
        "The most values that are parsed": (CHAT, {"metadata": {"a": [{}] * 190_000}}),
        "A full context, n 8": (COMPLETIONS, {"prompt": prompt_of(130_000), "n": 8}),
        "128 prompts of 3,000 tokens": (COMPLETIONS, {"prompt": [prompt_of(3000)] * 128}),
        "32 long stop strings": (
            CHAT,
            {"stop": [f"{n:x>4096}" for n in range(32)], "n": 128, "tools": tools(1, 1)},
        ),
        "A long answer, n 128, not streamed": (CHAT, {"n": 128, "max_tokens": 4000}),
    }


def memory_mb(pid, kind):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(kind)) / 1024


async def beside(served, work):
    """The work's outcome, the stream's longest gap, and the most that any process grew."""
    status = await served.look()
    pids = {each.pid: each.name for each in (*status.processes, *status.workers)}
    task, stream = served.begin(prompt_of(20), 8000)
    while len(stream.times) < 8:
        await asyncio.sleep(0.01)
    before = {pid: memory_mb(pid, "VmRSS") for pid in pids}
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    start = len(stream.times) - 1
    outcome = await work
    end = len(stream.times)
    while len(stream.times) == end and not task.done():
        await asyncio.sleep(0.01)
    if task.done():
        task.result()
    task.cancel()
    gap_s = max(b - a for a, b in itertools.pairwise(stream.times[start:]))
    return outcome, gap_s, max((memory_mb(p, "VmHWM") - before[p], pids[p]) for p in pids)


async def send(served, route, body):
    headers = {"Content-Type": "application/json"}
    async with aiohttp.request(
        "POST", f"{served.url}/v1/{route}", data=body, headers=headers
    ) as got:
        answer = await got.read()
    if got.status != 200:
        print(f"  {answer[:240].decode(errors='replace')}", file=sys.stderr)
    return got.status


async def slow_senders(served):
    host, port = served.url.removeprefix("http://").split(":")
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(5000):
            _, writer = await asyncio.open_connection(host, port)
            stack.push_async_callback(writer.wait_closed)
            stack.callback(writer.close)
            writer.write(head + b"content-length: 100\r\n\r\n{")
        body = {"model": served.deployment.model, "prompt": "Hi", "max_tokens": 2}
        return await send(served, COMPLETIONS, json.dumps(body))


async def measure(served, label, cases, basis):
    _, alone_s, _ = await beside(served, asyncio.sleep(2))
    rows = []
    for name, case in (cases | {"5,000 slow senders, then a request": None}).items():
        if case:
            route, fields = case
            asked = {"messages": [user("Hi")]} if route == CHAT else {}
            asked |= {"model": served.deployment.model, "max_tokens": 12} | fields
            work = send(served, route, json.dumps(asked, separators=(",", ":")).encode())
        else:
            work = slow_senders(served)
        status, gap_s, (grown_mb, process) = await beside(served, work)
        await served.clean(60)
        ours = f"{gap_s:.2f} s; {grown_mb:.0f} MB ({process})"
        print(name, status, ours, file=sys.stderr)
        peer = f"alone, {alone_s:.2f} s"
        rows.append(Row(f"{label}: {name} ({status})", ours, peer, "", "", "0.5 s; 200 MB", basis))
    return rows


async def main():
    with cluster(DEFAULT_MODEL, "1P+1D") as served:
        [pool_tokens] = {
            each.engine.num_blocks * each.engine.block_size for each in served.deployment.groups
        }
        for seed in range(pool_tokens // 500 + 1):
            await served.complete(prompt_of(500, seed), 2)
        rows = await measure(served, "SmolLM2", real_model_cases(), "measured")
    with cluster("llama3.1-8b", "1P+1D", stream_interval=1, ttft_ms=60_000, **LONG) as served:
        rows += await measure(served, "Long context", long_context_cases(), "emulated")
    record("one_client", rows)


if __name__ == "__main__":
    asyncio.run(main())
