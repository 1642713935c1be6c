"""Our gate and call guard around Dynamo's real parsers, with a model that says what it is told.

`python -m tests.router.scripted_server CHECKPOINT PARSER...` serves a model named after each
parser, and prints its port. A prompt holds the answer as `[[finish reason|text]]`.
"""

import asyncio
import functools
import re
import sys
from pathlib import Path

from dynamo import _core as dynamo
from tokenizers import Tokenizer

from router.call_guard import guard_calls
from router.gate_note import apply_gate_note
from router.http.gate import Gate
from router.http.prompt_format import PromptFormat
from router.http.tenants import Tenants
from router.http.upstream import UpstreamPool
from splitserve.parsers import Parsers
from splitserve.runtime.dynamo_adapter import Runtime
from splitserve.runtime.ports import listen, reserve_port, send_without_delay

EOS, TOKENS_A_CHUNK = 2, 7


async def recite(tokenizer, parser, body, send):
    prompt = tokenizer.decode(body["token_ids"], skip_special_tokens=False)
    reason, text = re.search(r"\[\[(length|stop)\|(.*)\]\]", prompt, re.DOTALL).groups()
    ids = tokenizer.encode(text).ids + [EOS] * (reason == "stop")
    if apply_gate_note(body).may_call:
        send = guard_calls(parser, tokenizer, body, send)
    for start in range(0, len(ids), TOKENS_A_CHUNK):
        chunk = {"token_ids": ids[start : start + TOKENS_A_CHUNK], "index": 0}
        send(chunk | {"finish_reason": reason} if start + TOKENS_A_CHUNK >= len(ids) else chunk)


async def serve(folder, parsers):
    runtime, reserved, endpoints = Runtime(), reserve_port(), []
    tokenizer, port = Tokenizer.from_file(f"{folder}/tokenizer.json"), reserved.getsockname()[1]
    for parser in parsers:
        path, config = f"scripted.{parser}.generate", dynamo.ModelRuntimeConfig()
        endpoints.append(runtime.serve(path, functools.partial(recite, tokenizer, parser)))
        config.tool_call_parser, config.reasoning_parser = parser, "qwen3"
        await dynamo.register_model(
            dynamo.ModelInput.Tokens,
            dynamo.ModelType.Chat,
            runtime.endpoint(path),
            str(folder),
            parser,
            worker_type=dynamo.WorkerType.Aggregated,
            runtime_config=config,
            ignore_weights=True,
        )
    arguments = dynamo.EntrypointArgs(
        dynamo.EngineType.Dynamic, http_host="127.0.0.1", http_port=port, namespace="scripted"
    )
    engine = await dynamo.make_engine(runtime._runtime, arguments)
    http = asyncio.ensure_future(dynamo.run_input(runtime._runtime, "http", engine))
    upstreams = UpstreamPool(port)
    while (await upstreams.get("/v1/models", 1) or b"").count(b'"id"') < len(parsers):
        await asyncio.sleep(0.05)
    send_without_delay()
    gate = Gate(upstreams, "", PromptFormat(folder, Parsers("hermes")), 4096, None, Tenants())
    gate.is_open, listener = True, listen("127.0.0.1", 0)
    server = await gate.listen(listener)
    print(server.sockets[0].getsockname()[1], flush=True)
    await http


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), sys.argv[2:]))
