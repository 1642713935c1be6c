"""Sends queries as they are issued, times their answers, and ends a run that cannot be valid."""

import asyncio
import math
import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Sequence
from time import monotonic

from harness.mlperf.answer import Answer
from harness.mlperf.api_key import api_key, without_key
from harness.mlperf.cuts import cut_by_probe, cut_in_answer
from harness.mlperf.job import ClientStats, Job, Progress, RunEnd
from harness.mlperf.requests import Request, open_requests
from harness.mlperf.stream import RequestFailed, complete
from harness.mlperf.tally import Tally, latency_stats

_TICK_S = 0.05
_TICKS_A_REPORT = 10
_BUSY_WAIT_S = 0.5

OnAnswer = Callable[[int, Answer], None]  # takes the query's id


class LoadClient:
    """Lives on the event loop's thread.

    `ended` gets the run's figures at the first `stop`. `drained` is set when `close` has been
    called and every query has been answered or dropped. Sessions' turns count for nothing until
    `start_judging`.
    """

    def __init__(self, job: Job, on_first_token: OnAnswer, on_done: OnAnswer) -> None:
        self._job = job
        self._on_first_token = on_first_token
        self._on_done = on_done
        self._requests = open_requests(job.bodies, job.spec)
        self._head = job.target.head(api_key())
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[ClientStats] = self._loop.create_future()
        self.drained = asyncio.Event()
        self._is_closed = False
        self._held: deque[tuple[int, int, float]] = deque()
        self._open: dict[int, tuple[float, Answer]] = {}  # by query id, with when it was issued
        self._tasks: set[asyncio.Task[None]] = set()
        self._tally = Tally(job.bounds)
        self._lags_ms = array("d")
        self._counts: Counter[str] = Counter()
        self._first_refusal = ""
        self._start_s = self._last_issued_s = monotonic()
        self._last_done_s = self._last_issued_done_s = self._start_s
        self._closed_s = self._start_s
        self._judged_from_s = math.inf if job.turns else -math.inf
        self._start_cpu_s = self._tails_s = 0.0

    @property
    def num_issued(self) -> int:
        return self._counts["issued"]

    @property
    def has_dropped(self) -> bool:
        return self._job.when_busy == "drop" and self._counts["refused"] > 0

    async def check_longest_prompt(self) -> None:
        """Before the first query. A server that counts our ids is checked in each answer."""
        header = self._requests.header
        if header.endpoint.prompt_count != "own":
            return
        prompt, num_tokens = header.longest_prompt, header.longest_prompt_len
        try:
            if cut := await cut_by_probe(header.endpoint, prompt, num_tokens, self._job.stall_s):
                self.stop("failed", cut)
        except RequestFailed as error:
            ending: RunEnd = "refused" if error.is_refusal else "failed"
            self.stop(ending, f"a prompt of {num_tokens:,} tokens failed: {error}")

    def issue(self, queries: Sequence[tuple[int, int]], issued_s: float) -> None:
        """Take (query id, sample) pairs, whose latency runs from `issued_s`."""
        if not (self.num_issued or self._job.turns):
            self._start_clock(issued_s)
        if issued_s >= self._judged_from_s:
            self._counts["issued"] += len(queries)
            self._last_issued_s = issued_s
        self._held.extend((query, sample, issued_s) for query, sample in queries)
        self._send_held()

    def start_judging(self) -> None:
        self._judged_from_s = monotonic()
        self._start_clock(self._judged_from_s)

    def close(self) -> None:
        """No further query will be issued."""
        self._is_closed, self._closed_s = True, monotonic()
        self._send_held()

    async def watch(self, report: Callable[[Progress], None]) -> None:
        woke_s = monotonic()
        while not self.ended.done():
            for _ in range(_TICKS_A_REPORT):
                await asyncio.sleep(_TICK_S)
                due_s, woke_s = woke_s + _TICK_S, monotonic()
                self._lags_ms.append(max(0.0, woke_s - due_s) * 1000)
            if self.num_issued or self._job.turns:
                report(self._check())

    def stop(self, ending: RunEnd, failure: str = "") -> None:
        if not self.ended.done():
            self.ended.set_result(self._stats(ending, without_key(failure)))

    def _start_clock(self, now_s: float) -> None:
        self._start_s = self._last_done_s = self._last_issued_done_s = now_s
        self._start_cpu_s = time.process_time()
        self._counts["peak open"] = 0
        del self._lags_ms[:]

    def _judged_open(self) -> list[tuple[float, Answer]]:
        return [each for each in self._open.values() if each[0] >= self._judged_from_s]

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
            self._check_answers()
            self.drained.set()

    def _check_answers(self) -> None:
        if self._job.mode != "performance":
            return
        failure = self._tally.cut_answers()
        if not self._job.closed_loop:  # whose figures stand whether or not they are within bounds
            failure = failure or self._tally.unmeasured_tpot()
        if failure:
            self.stop("failed", failure)

    def _forget(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.stop("failed", f"the load generator failed: {error!r}")

    async def _ask(self, query: int, sample: int, issued_s: float, answer: Answer) -> None:
        def on_first_token() -> None:
            self._on_first_token(query, answer)
            ttft_ms = (monotonic() - issued_s) * 1000
            self._counts["late first"] += bool(is_judged and bounds and ttft_ms > bounds.ttft_ms)

        job, bounds, is_judged = self._job, self._job.bounds, issued_s >= self._judged_from_s
        request, was_refused = self._requests.next(sample), False
        answer.max_tokens = request.max_tokens
        if request.answer_ids is not None:
            answer.keeps_content, answer.token_ids = True, request.answer_ids
        while answer.finish_reason is None:
            try:
                await complete(job.target, self._head, request.body, answer, on_first_token)
            except RequestFailed as error:
                if not error.is_backpressure:
                    ending: RunEnd = "refused" if error.is_refusal else "failed"
                    return self.stop(ending, f"a request failed: {error}")
                self._counts["refused"] += is_judged and not was_refused
                self._first_refusal = self._first_refusal or without_key(str(error))
                was_refused = True
                if job.when_busy == "stop":
                    return self.stop("hopeless")
                if job.when_busy == "drop":
                    break
                await asyncio.sleep(_BUSY_WAIT_S)
        del self._open[query]
        if answer.finish_reason is None:
            return self._send_held()
        self._record(issued_s, request, answer)
        self._send_held()
        # LoadGen must not hear the last answer of a failed run, or its log would say VALID.
        return None if self.ended.done() else self._on_done(query, answer)

    def _record(self, issued_s: float, request: Request, answer: Answer) -> None:
        last_s = answer.heard_s
        self._last_done_s = max(self._last_done_s, last_s)
        if issued_s == self._last_issued_s:
            self._last_issued_done_s = max(self._last_issued_done_s, last_s)
        if issued_s >= self._judged_from_s:
            self._tails_s += monotonic() - last_s
            self._tally.add(issued_s, request, answer)
        if self._requests.header.endpoint.prompt_count == "ids" and (
            cut := cut_in_answer(answer, request.num_prompt_tokens)
        ):
            self.stop("failed", cut)

    def _overdue_ms(self) -> list[float]:
        """The waits so far of requests that have no first token, and are late already."""
        if self._job.bounds is None:
            return []
        now_s = monotonic()
        waits_ms = (
            (now_s - issued_s) * 1000
            for issued_s, answer in self._judged_open()
            if answer.first_token_s is None
        )
        return [wait_ms for wait_ms in waits_ms if wait_ms > self._job.bounds.ttft_ms]

    def _check(self) -> Progress:
        """Stop a run that is too late to pass, or has stalled."""
        job, counts, now_s = self._job, self._counts, monotonic()
        num_late_first = counts["late first"] + len(self._overdue_ms())
        num_late = max(num_late_first, self._tally.counts["late rest"])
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
            num_done=len(self._tally.timings),
            num_open=len(self._open),
            num_late=num_late,
            num_refused=counts["refused"],
            is_draining=self._is_closed and not self._held,
            is_warming=self._judged_from_s == math.inf,
        )

    def _stats(self, ending: RunEnd, failure: str) -> ClientStats:
        now_s, counts, bounds = monotonic(), self._counts, self._job.bounds
        tally, timings = self._tally, self._tally.timings
        elapsed_s = max(now_s - self._start_s, 1e-6)
        latencies_ms = [each.latency_ms for each in timings]
        ttft = tpot = latency = None
        if bounds:
            ttfts_ms = [each.ttft_ms for each in timings] + self._overdue_ms()
            ttfts_ms += [
                (answer.first_token_s - issued_s) * 1000
                for issued_s, answer in self._judged_open()
                if answer.first_token_s is not None
            ]
            ttft = latency_stats(ttfts_ms, bounds.percentile, bounds.ttft_ms)
            tpot = latency_stats(tally.tpots_ms(), bounds.percentile, bounds.tpot_ms)
            latency = latency_stats(latencies_ms, bounds.percentile)
        lag = latency_stats(self._lags_ms, 99)
        open_s = sum(latencies_ms) / 1000 + sum(now_s - at_s for at_s, _ in self._judged_open())
        halfway_s, good_issued_s = (self._start_s + self._last_issued_s) / 2, tally.good_issued_s()
        return ClientStats(
            ending=ending,
            failure=failure,
            corrections=tally.corrections(),
            elapsed_s=elapsed_s,
            last_issued_s=self._last_issued_s - self._start_s,
            last_issued_done_s=self._last_issued_done_s - self._start_s,
            last_done_s=self._last_done_s - self._start_s,
            closed_s=self._closed_s - self._start_s,
            num_issued=counts["issued"],
            num_done=len(timings),
            num_tokens=tally.counts["tokens"],
            num_refused=counts["refused"],
            first_refusal=self._first_refusal,
            num_good=len(good_issued_s),
            num_good_in_second_half=sum(each > halfway_s for each in good_issued_s),
            ttft=ttft,
            tpot=tpot,
            latency=latency,
            mean_tail_ms=1000 * self._tails_s / max(len(timings), 1),
            peak_open=counts["peak open"],
            mean_open=open_s / elapsed_s,
            num_one_token=tally.counts["one token"],
            num_wrong_length=tally.counts["wrong length"],
            num_cached=tally.counts["cached"],
            cache_hit_rate=tally.cache_hit_rate,
            num_lost_context=tally.counts["lost context"],
            num_uncounted=tally.counts["uncounted"],
            cpu_share=(time.process_time() - self._start_cpu_s) / max(elapsed_s, 1.0),
            lag_p99_ms=lag.p99_ms if lag else 0.0,
        )
