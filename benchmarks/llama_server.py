"""Running llama-server, and reading its greedy tokens."""

import http.client
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from typing import NamedTuple

from benchmarks.llama_cpp import Build
from benchmarks.peer_processes import arguments, servers, shape_in_words

_SLOTS = 32  # in all
_SLOT_TOKENS = 256


class Tuning(NamedTuple):
    kind: str
    flash: str
    num_processes: int
    batch_size: int
    unified_kv: bool

    def __str__(self) -> str:
        batches = f"batches of {self.batch_size}, {'one KV' if self.unified_kv else 'a KV a slot'}"
        shape = shape_in_words(self.num_processes)
        return f"{self.kind}, flash attention {self.flash}, {batches}, {shape}"


def serving(build: Build, tuning: Tuning) -> AbstractContextManager[str]:
    """Yields the URL."""
    slots = _SLOTS // tuning.num_processes
    options = {
        "--model": build.model(tuning.kind),
        "--threads": 2 // tuning.num_processes,
        "--flash-attn": tuning.flash,
        "--parallel": slots,
        "--ctx-size": slots * _SLOT_TOKENS,
        "--batch-size": tuning.batch_size,
        # MLPerf forbids reusing prompts, so saving them would be wasted work.
        "--cache-ram": 0,
        # The first free slot: it batches only neighbouring slots together.
        "--slot-prompt-similarity": 0,
    }
    command = [build.program("llama-server"), "--log-disable", *arguments(options)]
    command.append("--kv-unified" if tuning.unified_kv else "--no-kv-unified")
    return servers(command, tuning.num_processes)


def greedy_tokens(
    build: Build, kind: str, prompts: Sequence[list[int]], answers: Sequence[list[int]]
) -> list[list[int]]:
    """llama.cpp's choice for each token of each answer, given the prompt and the tokens before."""
    num_slots = 8
    options = {"--model": build.model(kind), "--threads": 1, "--parallel": num_slots}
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
