"""The load generator's process: one job on stdin, its progress and figures on stdout.

LoadGen reads its configuration once a process, cannot be stopped, and writes to the working
directory. So each run has a process and a folder of its own, and stops early by exiting.
"""

import asyncio
import gc
import itertools
import os
import resource
import sys
import threading
from array import array
from collections.abc import Callable
from time import monotonic
from typing import Any

import mlperf_loadgen as loadgen
import msgspec
import uvloop

from harness.mlperf.answer import Answer
from harness.mlperf.client import LoadClient
from harness.mlperf.job import AUDIT_CONF, USER_CONF, ClosedLoop, Job
from harness.mlperf.sessions import run_sessions

_MACOS_OPEN_MAX = 10_240  # its hard limit is infinite, which it may refuse as a soft one


def main() -> None:
    job = msgspec.json.decode(sys.stdin.buffer.readline(), type=Job)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    num_files = _MACOS_OPEN_MAX if most_files == resource.RLIM_INFINITY else most_files
    resource.setrlimit(resource.RLIMIT_NOFILE, (num_files, most_files))
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    uvloop.run(_run(job))


def _exit_with_parent() -> None:
    """The parent holds our stdin open, so it closes when the parent dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _send(message: msgspec.Struct) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
    sys.stdout.buffer.flush()


async def _run(job: Job) -> None:
    if job.closed_loop:
        answered: asyncio.Queue[int] = asyncio.Queue()
        client = LoadClient(job, lambda *_: None, lambda query, _: answered.put_nowait(query))
        if job.turns:
            issuing = run_sessions(job.turns, job.closed_loop, answered, client)
        else:
            issuing = _run_closed_loop(job.closed_loop, job.num_samples, answered, client)
    elif job.replay_s is not None:
        client = LoadClient(job, lambda *_: None, lambda *_: None)
        issuing = _replay(job.replay_s, client)
    else:
        responder = _Responder(job)
        client = LoadClient(job, responder.first_token, responder.done)
        issuing = _run_under_loadgen(job, client)

    async def check_and_issue() -> None:
        await client.check_longest_prompt()
        if not client.ended.done():
            await issuing

    tasks: list[asyncio.Future[Any]] = [
        asyncio.ensure_future(work) for work in (check_and_issue(), client.watch(_send))
    ]
    await asyncio.wait([*tasks, client.ended], return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        if task.done() and (error := task.exception()):
            client.stop("failed", f"the load generator failed: {error!r}")
    client.stop("finished")
    _send(client.ended.result())
    os._exit(0)


async def _run_closed_loop(
    loop: ClosedLoop, num_samples: int, answered: "asyncio.Queue[int]", client: LoadClient
) -> None:
    end_s = monotonic() + loop.min_duration_s
    for query in itertools.count():
        if query >= loop.concurrency:
            if query >= loop.min_queries and monotonic() >= end_s:
                break
            await answered.get()
        client.issue([(query, query % num_samples)], monotonic())
    client.close()
    await client.drained.wait()


async def _replay(arrivals_s: list[float], client: LoadClient) -> None:
    """A trace's own schedule. As under LoadGen, latency runs from the scheduled time."""
    start_s = monotonic()
    for query, arrival_s in enumerate(arrivals_s):
        while (wait_s := start_s + arrival_s - monotonic()) > 0:
            await asyncio.sleep(max(wait_s, 0.001))
        client.issue([(query, query)], start_s + arrival_s)
    client.close()
    await client.drained.wait()


async def _run_under_loadgen(job: Job, client: LoadClient) -> None:
    """LoadGen never hears of a dropped query, so it cannot end such a run, or call it VALID."""
    loop = asyncio.get_running_loop()
    test = loop.run_in_executor(None, _run_loadgen, job, client, loop)
    drained: asyncio.Future[Any] = asyncio.ensure_future(client.drained.wait())
    await asyncio.wait([test, drained], return_when=asyncio.FIRST_COMPLETED)
    if test.done() or not client.has_dropped:
        await test


def _run_loadgen(job: Job, client: LoadClient, loop: asyncio.AbstractEventLoop) -> None:
    def issue(samples: list[Any]) -> None:
        # This is LoadGen's thread, where an exception is a segfault and a delay is a late query.
        queries = [(sample.id, sample.index) for sample in samples]
        loop.call_soon_threadsafe(client.issue, queries, monotonic())

    def flush() -> None:
        loop.call_soon_threadsafe(client.close)

    settings = loadgen.TestSettings()
    settings.scenario = getattr(loadgen.TestScenario, job.loadgen_scenario)
    if settings.FromConfig(USER_CONF, job.loadgen_model, job.loadgen_scenario):
        raise ValueError(f"LoadGen cannot read {USER_CONF}")
    modes = loadgen.TestMode
    settings.mode = modes.AccuracyOnly if job.mode == "accuracy" else modes.PerformanceOnly
    settings.schedule_rng_seed = job.schedule_seed
    if job.bounds:  # the file holds only whole milliseconds
        settings.ttft_latency = round(job.bounds.ttft_ms * 1e6)
        settings.tpot_latency = round(job.bounds.tpot_ms * 1e6)
    logs = loadgen.LogSettings()
    logs.enable_trace = False
    logs.log_mode_async_poll_interval_ms = 100
    count = job.num_samples
    system = loadgen.ConstructSUT(issue, flush)
    library = loadgen.ConstructQSL(count, count, lambda _: None, lambda _: None)
    loadgen.StartTestWithLogSettings(system, library, settings, logs, AUDIT_CONF)


class _Responder:
    """Tells LoadGen of each answer, as int32 token ids where the run keeps them."""

    def __init__(self, job: Job) -> None:
        self._wants_first_token = job.loadgen_scenario == "Server"
        self._encode: Callable[[str], list[int]] | None = None
        if job.tokenizes_text:
            from harness.workload.tokenizer import load_tokenizer

            tokenizer = load_tokenizer(job.spec)
            self._encode = lambda text: tokenizer.encode(text, add_special_tokens=False)

    def first_token(self, query: int, answer: Answer) -> None:
        if self._wants_first_token:
            _respond(loadgen.FirstTokenComplete, query, answer.token_ids[:1], 1)

    def done(self, query: int, answer: Answer) -> None:
        token_ids = self._encode(answer.text) if self._encode else answer.token_ids
        _respond(loadgen.QuerySamplesComplete, query, token_ids, answer.num_tokens)


def _respond(call: Callable[..., None], query: int, token_ids: list[int], count: int) -> None:
    data = array("i", token_ids)  # LoadGen copies it before the call returns
    address, length = data.buffer_info()
    call([loadgen.QuerySampleResponse(query, address, length * data.itemsize, count)])


if __name__ == "__main__":
    main()
