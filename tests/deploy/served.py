"""A real engine's workers with a small model, run by `splitserve serve`."""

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
_STORY = (
    "The harbour town woke early. Fishermen mended their nets, the baker lit her ovens, and the "
    "children ran down to the water to watch the boats go out. "
)


def prose(tokenizer, length, start=0):
    """Token ids of real text, whose next token the model is seldom in doubt about."""
    return tokenizer.encode(_STORY * 40).ids[start : start + length]


class Served:
    """A subclass for each engine adds `counters_of` a worker, and `assert_nothing_is_held`."""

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
        """The engine's own, summed over the workers."""
        return sum(map(self.counters_of, self.workers(role)), Counter())

    def assert_recovers(self, killed):
        eventually(lambda: not any(map(is_alive, killed)))
        self.wait_until_whole()
        self.assert_answers_the_openai_client()
        self.assert_nothing_is_held()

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


def metrics_url(worker):
    return f"http://127.0.0.1:{psutil.Process(worker.pid).environ()['DYN_SYSTEM_PORT']}/metrics"


def metrics_of(worker):
    with urlopen(metrics_url(worker), timeout=30) as answer:
        families = text_string_to_metric_families(answer.read().decode())
        return [sample for family in families for sample in family.samples]


def family_of(worker):
    """The worker's process, and its engine's."""
    process = psutil.Process(worker.pid)
    return [process, *process.children(recursive=True)]


@contextlib.contextmanager
def paused(worker):
    """Stops the worker's engine, while its Dynamo process goes on taking requests."""
    engine = family_of(worker)[1:]
    for process in engine:
        process.suspend()
    try:
        yield
    finally:
        for process in engine:
            process.resume()


def kill(worker):
    """`kill -9` of the one process that the supervisor started. Its engine must follow it."""
    family = family_of(worker)
    family[0].kill()
    return family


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
def running(kind, flags, state_dir):
    """A `Served` of that kind. Nothing is left afterwards."""
    flags = [*flags, "--served-model-name", MODEL, "--max-seq-len", str(MAX_SEQ_LEN), "--port", "0"]
    command = [SPLITSERVE, "serve", *flags, "--state-dir", state_dir, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            lines = []
            while lines[-1:] != [b"}\n"]:
                lines.append(server.stdout.readline())
                assert lines[-1], f"serve ended: see {state_dir}/logs"
            assert json.loads(b"".join(lines))["ready"]
            served = kind(state_dir)
            served.processes()
            yield served
            served.processes()
        finally:
            server.terminate()
        assert server.wait(120) == 0
    assert [process for process in served.seen if is_alive(process)] == []
