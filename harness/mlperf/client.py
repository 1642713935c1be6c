"""Sends queries as they are issued, times their answers, and ends a run that cannot be valid."""

import asyncio
import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Sequence
from time import monotonic

from harness.mlperf.api_key import api_key, without_key
from harness.mlperf.job import Bodies, ClientStats, Job, LatencyStats, Progress, RunEnd
from harness.mlperf.requests import ComposedRequests, StoredRequests
from harness.mlperf.stream import Answer, RequestFailed, complete

_TICK_S = 0.05
_TICKS_A_REPORT = 10
_BUSY_WAIT_S = 0.5

OnAnswer = Callable[[int, Answer], None]  # takes the query's id


class LoadClient:
    """Lives on the event loop's thread.

    `ended` gets the run's figures at the first `stop`. `drained` is set when `close` has been
    called and every query has been answered or dropped.
    """

    def __init__(self, job: Job, on_first_token: OnAnswer, on_done: OnAnswer) -> None:
        self._job = job
        self._on_first_token = on_first_token
        self._on_done = on_done
        self._requests = (
            StoredRequests(job.bodies)
            if isinstance(job.bodies, Bodies)
            else ComposedRequests(job.bodies, job.spec)
        )
        self._head = job.target.head(api_key())
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[ClientStats] = self._loop.create_future()
        self.drained = asyncio.Event()
        self._is_closed = False
        self._held: deque[tuple[int, int, float]] = deque()
        self._open: dict[int, tuple[float, Answer]] = {}  # by query id, with when it was issued
        self._tasks: set[asyncio.Task[None]] = set()
        self._ttfts_ms, self._tpots_ms, self._latencies_ms = array("d"), array("d"), array("d")
        self._lags_ms, self._good_issued_s = array("d"), array("d")
        self._counts: Counter[str] = Counter()
        self._first_refusal = ""
        self._start_s = self._last_issued_s = monotonic()
        self._last_done_s = self._last_issued_done_s = self._start_s
        self._start_cpu_s = self._open_s = self._tails_s = 0.0

    @property
    def has_dropped(self) -> bool:
        return self._job.when_busy == "drop" and self._counts["refused"] > 0

    def issue(self, queries: Sequence[tuple[int, int]], issued_s: float) -> None:
        """Take (query id, sample) pairs, whose latency runs from `issued_s`."""
        if not self._counts["issued"]:
            self._start_s = self._last_done_s = self._last_issued_done_s = issued_s
            self._start_cpu_s = time.process_time()
        self._counts["issued"] += len(queries)
        self._last_issued_s = issued_s
        self._held.extend((query, sample, issued_s) for query, sample in queries)
        self._send_held()

    def close(self) -> None:
        """No further query will be issued."""
        self._is_closed = True
        self._send_held()

    async def watch(self, report: Callable[[Progress], None]) -> None:
        woke_s = monotonic()
        while not self.ended.done():
            for _ in range(_TICKS_A_REPORT):
                await asyncio.sleep(_TICK_S)
                due_s, woke_s = woke_s + _TICK_S, monotonic()
                self._lags_ms.append(max(0.0, woke_s - due_s) * 1000)
            if self._counts["issued"]:
                report(self._check())

    def stop(self, ending: RunEnd, failure: str = "") -> None:
        if not self.ended.done():
            self.ended.set_result(self._stats(ending, without_key(failure)))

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
        if self._is_closed and not self._open:
            self.drained.set()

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
        request, was_refused = self._requests.next(sample), False
        if request.answer_ids is not None:
            answer.keeps_content, answer.token_ids = True, request.answer_ids
        while answer.finish_reason is None:
            try:
                await complete(job.target, self._head, request.body, answer, on_first_token)
            except RequestFailed as error:
                if not error.is_backpressure:
                    ending: RunEnd = "refused" if error.is_refusal else "failed"
                    return self.stop(ending, f"a request failed: {error}")
                self._counts["refused"] += not was_refused
                self._first_refusal = self._first_refusal or without_key(str(error))
                was_refused = True
                if job.when_busy == "stop":
                    return self.stop("hopeless")
                if job.when_busy == "drop":
                    break
                await asyncio.sleep(_BUSY_WAIT_S)
        del self._open[query]
        if answer.finish_reason is not None:
            self._on_done(query, answer)
            self._record(issued_s, answer, request.forced_tokens)
        return self._send_held()

    def _record(self, issued_s: float, answer: Answer, forced_tokens: int | None) -> None:
        first_s, last_s = answer.first_token_s, answer.last_token_s
        assert first_s is not None and last_s is not None
        counts, bounds, num_tokens = self._counts, self._job.bounds, answer.num_tokens
        self._last_done_s = max(self._last_done_s, last_s)
        if issued_s == self._last_issued_s:
            self._last_issued_done_s = max(self._last_issued_done_s, last_s)
        self._open_s += last_s - issued_s
        self._tails_s += monotonic() - last_s
        self._latencies_ms.append((last_s - issued_s) * 1000)
        counts["done"] += 1
        counts["tokens"] += num_tokens
        counts["wrong length"] += forced_tokens not in (None, num_tokens)
        counts["cached"] += bool(answer.num_cached_tokens)
        counts["cache reported"] += answer.num_cached_tokens is not None
        counts["cached tokens"] += answer.num_cached_tokens or 0
        counts["prompt tokens"] += answer.num_prompt_tokens
        counts["uncounted"] += not answer.num_ids and answer.num_usage_tokens is None
        tpot_ms = (last_s - first_s) * 1000 / max(num_tokens - 1, 1)
        if num_tokens < 2:
            counts["one token"] += 1
        else:
            self._tpots_ms.append(tpot_ms)
            counts["late rest"] += bool(bounds and tpot_ms > bounds.tpot_ms)
        if bounds and (first_s - issued_s) * 1000 <= bounds.ttft_ms and tpot_ms <= bounds.tpot_ms:
            self._good_issued_s.append(issued_s)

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

    def _check(self) -> Progress:
        """Stop a run that is too late to pass, or has stalled."""
        job, counts, now_s = self._job, self._counts, monotonic()
        num_late = max(counts["late first"] + len(self._overdue_ms()), counts["late rest"])
        if job.max_late is not None and num_late > job.max_late:
            self.stop("hopeless")
        if heard_s := [answer.heard_s for _, answer in self._open.values()]:
            # In Offline and in a closed loop, a request may queue for as long as others move.
            may_queue = job.bounds is None or job.closed_loop
            since_s = max(*heard_s, self._last_done_s) if may_queue else min(heard_s)
            if now_s - since_s > job.stall_s:
                self.stop("failed", f"a request stalled: nothing came for {job.stall_s:g} s")
        return Progress(
            elapsed_s=now_s - self._start_s,
            num_done=counts["done"],
            num_open=len(self._open),
            num_late=num_late,
            num_refused=counts["refused"],
            is_draining=self._is_closed and not self._held,
        )

    def _stats(self, ending: RunEnd, failure: str) -> ClientStats:
        now_s, counts, bounds = monotonic(), self._counts, self._job.bounds
        elapsed_s = max(now_s - self._start_s, 1e-6)
        ttft = tpot = latency = None
        if bounds:
            ttfts_ms = [*self._ttfts_ms, *self._overdue_ms()]
            ttft = _latency_stats(ttfts_ms, bounds.percentile, bounds.ttft_ms)
            tpot = _latency_stats(self._tpots_ms, bounds.percentile, bounds.tpot_ms)
            latency = _latency_stats(self._latencies_ms, bounds.percentile)
        lag = _latency_stats(self._lags_ms, 99)
        open_s = self._open_s + sum(now_s - issued_s for issued_s, _ in self._open.values())
        halfway_s = (self._start_s + self._last_issued_s) / 2
        has_hit_rate = counts["cache reported"] and counts["prompt tokens"]
        return ClientStats(
            ending=ending,
            failure=failure,
            elapsed_s=elapsed_s,
            last_issued_s=self._last_issued_s - self._start_s,
            last_issued_done_s=self._last_issued_done_s - self._start_s,
            last_done_s=self._last_done_s - self._start_s,
            num_issued=counts["issued"],
            num_done=counts["done"],
            num_tokens=counts["tokens"],
            num_refused=counts["refused"],
            first_refusal=self._first_refusal,
            num_good=len(self._good_issued_s),
            num_good_in_second_half=sum(each > halfway_s for each in self._good_issued_s),
            ttft=ttft,
            tpot=tpot,
            latency=latency,
            mean_tail_ms=1000 * self._tails_s / max(counts["done"], 1),
            peak_open=counts["peak open"],
            mean_open=open_s / elapsed_s,
            num_one_token=counts["one token"],
            num_wrong_length=counts["wrong length"],
            num_cached=counts["cached"],
            cache_hit_rate=counts["cached tokens"] / counts["prompt tokens"]
            if has_hit_rate
            else None,
            num_uncounted=counts["uncounted"],
            cpu_share=(time.process_time() - self._start_cpu_s) / max(elapsed_s, 1.0),
            lag_p99_ms=lag.p99_ms if lag else 0.0,
        )


def _latency_stats(
    values_ms: Sequence[float], percentile: float, bound_ms: float = float("inf")
) -> LatencyStats | None:
    if not values_ms:
        return None
    ranked = sorted(values_ms)

    def at(percent: float) -> float:
        return ranked[int(len(ranked) * (percent / 100))]

    return LatencyStats(
        mean_ms=sum(ranked) / len(ranked),
        median_ms=at(50),
        p90_ms=at(90),
        p99_ms=at(99),
        at_percentile_ms=at(percentile),
        num_late=sum(value > bound_ms for value in ranked),
    )
