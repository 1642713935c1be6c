"""Running llama-server, and reading its greedy tokens."""

import http.client
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.llama_cpp import Build
from benchmarks.peer_processes import Peer, Setting, arguments, servers

_SLOT_TOKENS = 512
_SLOTS = 8  # for a core: more requests than it can hold within the bounds


def peer(build: Build, model: str) -> Peer:
    program = build.program("llama-server")

    def command(setting: Setting) -> list[str]:
        chosen = setting.chosen
        slots = _SLOTS * setting.num_threads
        options = {
            "--model": build.model(model, chosen["weights"]),
            "--threads": setting.num_threads,
            "--flash-attn": chosen["flash attention"],
            "--parallel": slots,
            "--ctx-size": slots * _SLOT_TOKENS,
            "--batch-size": setting.step_tokens,
            # MLPerf forbids reusing prompts, so saving them would be wasted work.
            "--cache-ram": 0,
            # The first free slot: it batches only neighbouring slots together.
            "--slot-prompt-similarity": 0,
        }
        layout = "--kv-unified" if chosen["KV"] == "unified" else "--no-kv-unified"
        return [program, "--log-disable", layout, *arguments(options)]

    choices = {
        "weights": build.kinds,
        "KV": ("unified", "by slot"),
        "flash attention": ("on", "off"),
    }
    return Peer("llama-server", choices, command)


def greedy_tokens(
    build: Build, gguf: str, prompts: Sequence[list[int]], answers: Sequence[list[int]]
) -> list[list[int]]:
    """llama.cpp's choice for each token of each answer, given the prompt and the tokens before."""
    num_slots = 8
    options = {"--model": gguf, "--threads": 1, "--parallel": num_slots}
    options |= {"--ctx-size": num_slots * _SLOT_TOKENS, "--cache-ram": 0}
    chosen: list[list[int]] = [[] for _ in prompts]

    def feed(url: str, slot: int) -> None:
        # A slot keeps its last prompt's KV, so each request computes one more token.
        fields = {"id_slot": slot, "n_predict": 1, "temperature": 0, "return_tokens": True}
        for row in range(slot, len(prompts), num_slots):
            for count in range(len(answers[row])):
                body = json.dumps(fields | {"prompt": prompts[row] + answers[row][:count]})
                with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as server:
                    server.request("POST", "/completion", body)
                    chosen[row] += json.load(server.getresponse())["tokens"]

    command = [build.program("llama-server"), "--log-disable", *arguments(options)]
    with servers(command, 1) as url, ThreadPoolExecutor(num_slots) as threads:
        list(threads.map(feed, [url] * num_slots, range(num_slots)))
    assert list(map(len, chosen)) == list(map(len, answers))
    return chosen
