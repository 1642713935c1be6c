"""The engine's real schedulers and the router's real policy, stepped on a virtual clock."""

import math
from collections import deque

from splitserve.config.layout import Role
from splitserve.engine.ranks import WorkerScheduler
from splitserve.engine.sequence import Sequence
from splitserve.errors import Overloaded
from splitserve.policy import routing
from splitserve.policy.admission import PoolLoad


class Worker:
    def __init__(self, group):
        self.role, self.costs, num_ranks = group.pool.role, group.costs, group.pool.attention_dp
        self.pace = routing.pace_of(group.costs, group.engine.max_num_tokens, num_ranks)
        self.scheduler = WorkerScheduler(group)
        self.step, self.step_ends = None, math.inf
        self.pulls, self.pull_ends = [deque() for _ in range(num_ranks)], [math.inf] * num_ranks
        self.pulled = []
        self.queries = {}  # sequence -> query number

    @property
    def queued(self):
        return sum(len(s.tokens) for s in self.queries if not s.num_generated)

    @property
    def held(self):
        return sum(len(s.tokens) for s in self.queries)

    @property
    def in_flight(self):
        return len(self.queries)

    def start_pull(self, rank, now):
        self.pull_ends[rank] = math.inf
        if self.pulls[rank]:
            self.pull_ends[rank] = now + self.costs.transfer_ms(len(self.pulls[rank][0].tokens) - 1)

    def wake(self, now):
        if self.step:
            return
        for sequence in self.pulled:
            self.scheduler.end_pull(sequence, arrived=True)
        self.pulled.clear()
        step = self.scheduler.schedule()
        for sequence in step.to_pull:
            self.pulls[sequence.rank].append(sequence)
        for rank, ends in enumerate(self.pull_ends):
            if ends == math.inf:
                self.start_pull(rank, now)
        if step.chunks:
            self.step, self.step_ends = step, now + self.costs.step_ms(step.work())


class RealCluster:
    def __init__(self, groups, bounds, queries, concurrency=None, admission=None):
        self.workers = [Worker(group) for group in groups for _ in range(group.pool.count)]
        self.prefill = [worker for worker in self.workers if worker.role is Role.PREFILL]
        self.decode = self.workers[len(self.prefill) :]
        self.bounds, self.queries, self.admission = bounds, queries, admission
        self.resamples = groups[-1].engine.scheduling.resamples_first_token
        self.holds = groups[-1].holds_first_token or self.resamples
        self.sent_ms, self.first_token_ms, self.end_ms, self.leases = {}, {}, {}, {}
        count = len(queries.arrivals_ms)
        self.unsent = deque(range(concurrency or count, count))
        self.arrivals = deque(
            enumerate([0.0] * concurrency if concurrency else queries.arrivals_ms)
        )

    def run(self):
        while True:
            timers = [
                (time, index, rank)
                for index, worker in enumerate(self.workers)
                for rank, time in enumerate((worker.step_ends, *worker.pull_ends), -1)
            ]
            now, index, rank = min(timers)
            if self.arrivals and self.arrivals[0][1] < now:
                query, now = self.arrivals.popleft()
                self._arrive(query, now)
            elif now == math.inf:
                return
            elif rank < 0:
                self._end_step(self.workers[index], now)
            else:
                self._end_pull(self.workers[index], rank, now)
            for worker in self.workers:
                worker.wake(now)

    def _choose_decode(self, turn):
        held, queued = [w.held for w in self.decode], [w.queued for w in self.decode]
        return self.decode[routing.choose_decode(held, queued, turn)]

    def _arrive(self, query, now):
        prompt, output = int(self.queries.prompt_lens[query]), int(self.queries.output_lens[query])
        self.sent_ms[query] = now
        if self.admission:
            try:
                pools = PoolLoad(self.prefill), PoolLoad(self.decode)
                self.admission.check(now / 1000, prompt, output, *pools)
            except Overloaded:
                self.first_token_ms[query] = self.end_ms[query] = math.inf
                return
        worker = self._choose_decode(query)
        if self.prefill:
            remote = self.prefill[routing.choose_prefill([w.queued for w in self.prefill], query)]
            if worker.role is Role.DECODE or not routing.prefills_locally(
                prompt,
                remote.queued,
                worker.queued,
                worker.held,
                worker.in_flight,
                remote.pace,
                worker.pace,
                self.bounds.ttft_ms,
                self.bounds.tpot_ms,
            ):
                worker = remote
        if worker.role is Role.PREFILL:
            sequence = Sequence([0] * prompt, 1, keeps_blocks=output > 1)
        else:
            sequence = Sequence([0] * prompt, output)
            if self.admission:
                self.admission.record_local_prefill(prompt)
        worker.queries[sequence] = query
        worker.scheduler.add(sequence)

    def _end_step(self, worker, now):
        step, worker.step, worker.step_ends = worker.step, None, math.inf
        advanced = worker.scheduler.record(step, [0 for chunk in step.chunks if chunk.sampling])
        for _ in range(step.gain - 1):
            draft = step.next_draft()
            worker.scheduler.record(draft, [0] * len(draft.chunks))
        for sequence in advanced:
            query = worker.queries[sequence]
            if sequence.finish_reason:
                del worker.queries[sequence]
            if not (sequence.keeps_blocks and self.holds):
                self.first_token_ms.setdefault(query, now)
            if sequence.keeps_blocks:
                self._hand_off(worker, sequence, query)
            elif sequence.finish_reason:
                self.end_ms[query] = now
                if self.unsent:
                    self.arrivals.append((self.unsent.popleft(), now))

    def _hand_off(self, source, sequence, query):
        num_tokens = int(self.queries.output_lens[query]) + self.resamples
        handed = Sequence(sequence.tokens[:-1], num_tokens)
        handed.append(0)
        self.leases[handed] = source, sequence.blocks
        target = self._choose_decode(query)
        target.queries[handed] = query
        target.scheduler.add_inbound(handed)

    def _end_pull(self, worker, rank, now):
        sequence = worker.pulls[rank].popleft()
        worker.pulled.append(sequence)
        worker.start_pull(rank, now)
        if not self.resamples:
            self.first_token_ms.setdefault(worker.queries[sequence], now)
        source, blocks = self.leases.pop(sequence)
        source.scheduler.blocks.give_back(blocks)
