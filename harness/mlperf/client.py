"""Sends queries as they are issued, and watches for the moment when a run is lost."""

import asyncio
import os
import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Literal

from harness.mlperf.endpoint import api_key, without_key
from harness.mlperf.job import ClientStats, Job, LatencyStats, Progress
from harness.mlperf.stream import Answer, RequestFailed, complete

_TICK_S = 0.05
_TICKS_A_LOOK = 10
_BUSY_WAIT_S = 0.5

Ending = Literal["finished", "hopeless", "failed", "refused"]
Report = Callable[[int, Answer], None]  # takes the query's id


class LoadClient:
    """Lives on the event loop's thread. `ended` is set by the first of `stop` and a lost run."""

    def __init__(self, job: Job, on_first_token: Report, on_done: Report) -> None:
        self._job = job
        self._on_first_token = on_first_token
        self._on_done = on_done
        self._head = job.target.head(api_key())
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[ClientStats] = self._loop.create_future()
        self._held: deque[tuple[int, int, float]] = deque()
        self._open: dict[int, tuple[float, Answer]] = {}  # by query id, with when it was issued
        self._tasks: set[asyncio.Task[None]] = set()
        self._ttfts_ms, self._tpots_ms, self._lags_ms = array("d"), array("d"), array("d")
        self._counts: Counter[str] = Counter()
        self._start_s = self._heard_s = self._last_issued_s = self._last_issued_done_s = monotonic()
        self._start_cpu_s = self._open_s = 0.0

    def issue(self, queries: Sequence[tuple[int, int]], issued_s: float) -> None:
        """Take (query id, sample) pairs, whose latency runs from `issued_s`."""
        if not self._counts["issued"]:
            self._start_s = self._heard_s = issued_s
            self._start_cpu_s = time.process_time()
        self._counts["issued"] += len(queries)
        self._last_issued_s = issued_s
        self._held.extend((query, sample, issued_s) for query, sample in queries)
        self._send_held()

    @property
    def num_done(self) -> int:
        return self._counts["done"]

    async def watch(self, report: Callable[[Progress], None]) -> None:
        woke_s = monotonic()
        while not self.ended.done():
            for _ in range(_TICKS_A_LOOK):
                await asyncio.sleep(_TICK_S)
                due_s, woke_s = woke_s + _TICK_S, monotonic()
                self._lags_ms.append(max(0.0, woke_s - due_s) * 1000)
            if self._counts["issued"]:
                report(self._look())

    def stop(self, ending: Ending, failure: str = "") -> None:
        if self.ended.done():
            return
        now_s, counts, bounds = monotonic(), self._counts, self._job.bounds
        elapsed_s = max(now_s - self._start_s, 1e-6)
        ttft = tpot = None
        if bounds:
            ttfts_ms = [*self._ttfts_ms, *self._overdue_ms()]
            ttft = _latency_stats(ttfts_ms, bounds.ttft_ms, bounds.percentile)
            tpot = _latency_stats(self._tpots_ms, bounds.tpot_ms, bounds.percentile)
        lag = _latency_stats(self._lags_ms, 0, 99)
        open_s = self._open_s + sum(now_s - issued_s for issued_s, _ in self._open.values())
        self.ended.set_result(
            ClientStats(
                ending=ending,
                failure=without_key(failure),
                elapsed_s=elapsed_s,
                last_issued_done_s=self._last_issued_done_s - self._start_s,
                num_issued=counts["issued"],
                num_done=counts["done"],
                num_tokens=counts["tokens"],
                ttft=ttft,
                tpot=tpot,
                peak_open=counts["peak open"],
                mean_open=open_s / elapsed_s,
                num_one_token=counts["one token"],
                num_wrong_length=counts["wrong length"],
                num_cached=counts["cached"],
                num_uncounted=counts["uncounted"],
                cpu_share=(time.process_time() - self._start_cpu_s) / max(elapsed_s, 1.0),
                lag_p99_ms=lag.p99_ms if lag else 0.0,
            )
        )

    def _send_held(self) -> None:
        most = self._job.max_streams
        while self._held and (most is None or len(self._open) < most):
            query, sample, issued_s = self._held.popleft()
            answer = Answer(monotonic(), keeps_content=self._job.mode != "performance")
            self._open[query] = (issued_s, answer)
            task = self._loop.create_task(self._ask(query, sample, issued_s, answer))
            self._tasks.add(task)
            task.add_done_callback(self._forget)
        self._counts["peak open"] = max(self._counts["peak open"], len(self._open))

    def _forget(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.stop("failed", f"the load generator failed: {error!r}")

    async def _ask(self, query: int, sample: int, issued_s: float, answer: Answer) -> None:
        def on_first_token() -> None:
            self._on_first_token(query, answer)
            ttft_ms = (monotonic() - issued_s) * 1000
            self._ttfts_ms.append(ttft_ms)
            self._counts["late first"] += bool(bounds and ttft_ms > bounds.ttft_ms)

        job, bounds = self._job, self._job.bounds
        offset, size, forced_tokens = job.samples[sample]
        while True:
            try:
                body = os.pread(job.bodies_fd, size, offset)
                await complete(job.target, self._head, body, answer, on_first_token)
                break
            except RequestFailed as error:
                if not (job.waits_when_busy and error.is_backpressure):
                    ending: Ending = "refused" if error.is_refusal else "failed"
                    return self.stop(ending, f"a request failed: {error}")
            await asyncio.sleep(_BUSY_WAIT_S)
        self._on_done(query, answer)
        self._record(issued_s, answer, forced_tokens)
        del self._open[query]
        return self._send_held()

    def _record(self, issued_s: float, answer: Answer, forced_tokens: int | None) -> None:
        assert answer.first_token_s is not None
        self._heard_s = now_s = monotonic()
        counts, bounds, num_tokens = self._counts, self._job.bounds, answer.num_tokens
        self._open_s += now_s - issued_s
        if issued_s == self._last_issued_s:
            self._last_issued_done_s = now_s
        counts["done"] += 1
        counts["tokens"] += num_tokens
        counts["wrong length"] += forced_tokens not in (None, num_tokens)
        counts["cached"] += answer.num_cached_tokens > 0
        counts["uncounted"] += not answer.num_ids and answer.num_usage_tokens is None
        if num_tokens < 2:
            counts["one token"] += 1
            return
        tpot_ms = (now_s - answer.first_token_s) * 1000 / (num_tokens - 1)
        self._tpots_ms.append(tpot_ms)
        counts["late rest"] += bool(bounds and tpot_ms > bounds.tpot_ms)

    def _overdue_ms(self) -> list[float]:
        """The waits so far of requests that have no first token, and are late already."""
        if self._job.bounds is None:
            return []
        now_s = monotonic()
        waits_ms = (
            (now_s - issued_s) * 1000
            for issued_s, answer in self._open.values()
            if answer.first_token_s is None
        )
        return [wait_ms for wait_ms in waits_ms if wait_ms > self._job.bounds.ttft_ms]

    def _look(self) -> Progress:
        job, counts, now_s = self._job, self._counts, monotonic()
        num_late = max(counts["late first"] + len(self._overdue_ms()), counts["late rest"])
        if job.max_late is not None and num_late > job.max_late:
            self.stop("hopeless")
        if heard_s := [answer.heard_s for _, answer in self._open.values()]:
            # Where latency is not judged, a request may queue for as long as others move.
            since_s = min(heard_s) if job.bounds else max(*heard_s, self._heard_s)
            if now_s - since_s > job.stall_s:
                self.stop("failed", f"a request stalled: nothing came for {job.stall_s:g} s")
        return Progress(now_s - self._start_s, counts["done"], len(self._open), num_late)


def _latency_stats(
    values_ms: Sequence[float], bound_ms: float, percentile: float
) -> LatencyStats | None:
    if not values_ms:
        return None
    ranked = sorted(values_ms)
    p99_ms, at_percentile_ms = (ranked[int(len(ranked) * (p / 100))] for p in (99, percentile))
    num_late = sum(value > bound_ms for value in ranked)
    return LatencyStats(sum(ranked) / len(ranked), p99_ms, at_percentile_ms, num_late)
