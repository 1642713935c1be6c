"""A deployment of real vLLM workers, run by `splitserve serve` and read through vLLM's metrics."""

import asyncio
import contextlib
import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from urllib.request import urlopen

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from deploy.supervisor.control import ask_supervisor
from tests.serving.client import Completion, complete

MODEL = "smol"
MAX_SEQ_LEN = 1024
SPLITSERVE = Path(sys.executable).with_name("splitserve")
STARTUP_S = 600
_HELD = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
_STORY = (
    "The harbour town woke early. Fishermen mended their nets, the baker lit her ovens, and the "
    "children ran down to the water to watch the boats go out. "
)


def prose(tokenizer, length, start=0):
    """Token ids of real text, whose next token the model is seldom in doubt about."""
    return tokenizer.encode(_STORY * 40).ids[start : start + length]


class Served:
    def __init__(self, state_dir):
        self.state_dir = state_dir
        self.url = self.status().url
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.seen = set()  # every process that it ever had

    def status(self):
        return ask_supervisor(self.state_dir)

    def workers(self, role=None):
        return [worker for worker in self.status().workers if role in (None, worker.role)]

    def processes(self):
        found = psutil.Process(self.status().pid).children(recursive=True)
        self.seen.update(found)
        return found

    async def complete(self, prompt, max_tokens, **options):
        return await complete(self.url, MODEL, prompt, max_tokens, **options)

    def begin(self, prompt, max_tokens, **options):
        """A task, and the completion that it is filling."""
        completion = Completion()
        work = self.complete(prompt, max_tokens, into=completion, **options)
        return asyncio.create_task(work), completion

    def resplit(self, layout):
        self.processes()
        command = [SPLITSERVE, "resplit", "--layout", layout, "--state-dir", self.state_dir]
        if self.status().layout != layout:
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        self.wait_until_whole()

    def wait_until_whole(self):
        def is_whole():
            status = self.status()
            in_use = status.router and status.router.prefill_workers + status.router.decode_workers
            return status.ready and in_use == len(status.workers)

        eventually(is_whole, STARTUP_S)
        self.processes()

    def counters(self, role=None):
        """vLLM's own, summed over the workers. A prompt token's source is part of its name."""
        return sum(map(counters_of, self.workers(role)), Counter())

    def assert_nothing_is_held(self):
        """Blocks must come back because they were freed, and not because their lease ran out."""
        expired = self.counters()["nixl_num_kv_expired_reqs_total"]

        def is_idle():
            counters, router = self.counters(), self.status().router
            return not any([router.in_flight, router.held_tokens, *(counters[g] for g in _HELD)])

        eventually(is_idle)
        assert self.counters()["nixl_num_kv_expired_reqs_total"] == expired

    def assert_answers_the_openai_client(self):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        options = {"model": MODEL, "temperature": 0, "max_tokens": 20}
        whole = self.client.chat.completions.create(messages=question, **options)
        [choice] = whole.choices
        assert "Paris" in choice.message.content
        assert (whole.model, choice.finish_reason) == (MODEL, "stop")
        chunks = self.client.chat.completions.create(messages=question, stream=True, **options)
        deltas = [choice.delta.content or "" for chunk in chunks for choice in chunk.choices]
        assert len(deltas) > 3 and "".join(deltas) == choice.message.content
        options |= {"prompt": "1, 2, 3, 4,", "max_tokens": 6}
        text = self.client.completions.create(**options).choices[0].text
        assert text == " 5, 6,"
        chunks = self.client.completions.create(stream=True, **options)
        assert "".join(choice.text for chunk in chunks for choice in chunk.choices) == text


def counters_of(worker):
    port = psutil.Process(worker.pid).environ()["DYN_SYSTEM_PORT"]
    with urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as answer:
        families = list(text_string_to_metric_families(answer.read().decode()))
    found = Counter()
    for sample in (sample for family in families for sample in family.samples):
        if sample.name.startswith("vllm:") and not sample.name.endswith("_created"):
            name = sample.labels.get("source") or sample.name.removeprefix("vllm:")
            found[name] += sample.value
            if name == "request_prompt_tokens_bucket" and float(sample.labels["le"]) == 1:
                found["canaries"] += sample.value  # or a test's own prompts of one token
    assert "kv_cache_usage_perc" in found
    for name in ("local_compute", "generation_tokens_total"):
        found[name] -= found["canaries"]
    return found


def family_of(worker):
    """The worker's process, and its engine's."""
    process = psutil.Process(worker.pid)
    return [process, *process.children(recursive=True)]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.2)
    return value


@contextlib.contextmanager
def serving(python, model, layout, state_dir):
    """In fp32, where neither batching nor recomputing changes a greedy token. Nothing is left."""
    flags = ["--backend", "vllm", "--worker-python", python, "--engine", "dtype=float32"]
    flags += ["--model", model, "--served-model-name", MODEL, "--layout", layout, "--oversubscribe"]
    flags += ["--max-seq-len", str(MAX_SEQ_LEN), "--kv-blocks", "128", "--port", "0"]
    # The same settings in every layout, so that a resplit replaces only the workers that it must.
    flags += ["--max-batch-size", "16", "--max-num-tokens", "256"]
    command = [SPLITSERVE, "serve", *flags, "--state-dir", state_dir, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            lines = []
            while lines[-1:] != [b"}\n"]:
                lines.append(server.stdout.readline())
                assert lines[-1], f"serve ended: see {state_dir}/logs"
            assert json.loads(b"".join(lines))["ready"]
            served = Served(state_dir)
            served.processes()
            yield served
            served.processes()
        finally:
            server.terminate()
        assert server.wait(120) == 0
    assert [process for process in served.seen if is_alive(process)] == []
