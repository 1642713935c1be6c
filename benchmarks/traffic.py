"""Open-loop traffic for the benchmarks that need each request's own times."""

import asyncio
import random
import resource
import time
from dataclasses import dataclass

import aiohttp

from tests.serving.client import Completion, Refused


@dataclass
class Outcome:
    completion: Completion
    ended: float | None = None
    error: Exception | None = None

    @property
    def ttft_ms(self):
        return (self.completion.times[0] - self.completion.began) * 1000

    @property
    def tpot_ms(self):
        times = self.completion.times
        return (times[-1] - times[0]) * 1000 / max(len(times) - 1, 1)

    def is_within(self, ttft_ms, tpot_ms):
        return not self.error and self.ttft_ms <= ttft_ms and self.tpot_ms <= tpot_ms

    @property
    def is_shed(self):
        return isinstance(self.error, Refused) and self.error.status == 429


class Traffic:
    """Poisson arrivals, seeded, on connections kept alive. `requests` yields prompt, max_tokens."""

    def __init__(self, served, requests, api_key=None):
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._served, self._requests = served, requests
        self._rng, self._tasks = random.Random(0), []
        self._session = None
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    async def offer(self, qps, duration_s, seed=None):
        """Returns when the last is sent. The outcomes go on filling. A seed repeats arrivals."""
        rng = self._rng if seed is None else random.Random(seed)
        due, outcomes = time.monotonic(), []
        end = due + duration_s
        while (due := due + rng.expovariate(qps)) < end:
            await asyncio.sleep(max(due - time.monotonic(), 0))
            outcomes.append(self.send())
        return outcomes

    def send(self):
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), headers=self._headers
        )
        outcome = Outcome(Completion())
        self._tasks.append(asyncio.create_task(self._send(outcome)))
        return outcome

    async def finish(self):
        await asyncio.gather(*self._tasks, return_exceptions=True)
        session, self._session = self._session, None
        await session.close()

    async def abandon(self):
        for task in self._tasks:
            task.cancel()
        await self.finish()

    async def _send(self, outcome):
        try:
            await self._served.complete(
                *next(self._requests), into=outcome.completion, session=self._session
            )
        except Exception as error:
            outcome.error = error
        outcome.ended = time.monotonic()
