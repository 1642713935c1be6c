"""The engine's real schedulers and the router's real policy, stepped on a virtual clock."""

import math
from collections import deque
from itertools import takewhile

from splitserve.config.layout import Role
from splitserve.engine.block_hashes import block_hashes
from splitserve.engine.ranks import WorkerScheduler
from splitserve.engine.sequence import Sequence
from splitserve.errors import Overloaded
from splitserve.policy import routing
from splitserve.policy.admission import PoolLoad


class Worker:
    def __init__(self, group):
        self.role, self.costs, num_ranks = group.pool.role, group.costs, group.pool.attention_dp
        self.pace = routing.pace_of(group.costs, group.engine.max_num_tokens)
        self.scheduler = WorkerScheduler(group)
        self.step, self.step_ends = None, math.inf
        self.pulls, self.pull_ends = [deque() for _ in range(num_ranks)], [math.inf] * num_ranks
        self.pulled = []
        self.queries = {}  # sequence -> query number
        self.engine = group.engine
        # Of the sequences whose prompts it has yet to compute or pull.
        self.num_queued_tokens, self.expected = {}, {}
        self.prompts, self.work_ms, self.last_turn = routing.PromptQueue(), {}, 0

    def cached(self, prompt):
        """As a router with an index that is never stale would have it."""
        if not self.engine.prefix_caching:
            return 0
        known = set().union(*self.expected.values())
        known.update(*(rank.published for rank in self.scheduler.blocks.ranks))
        hashes = block_hashes(prompt[:-1], self.engine.block_size)
        return self.engine.block_size * len(list(takewhile(known.__contains__, hashes)))

    def expect(self, sequence, prompt, query):
        self.queries[sequence] = query
        if self.engine.prefix_caching:
            self.expected[sequence] = block_hashes(prompt, self.engine.block_size)

    @property
    def queued(self):
        return sum(self.num_queued_tokens.values())

    @property
    def held(self):
        return sum(len(s.tokens) for s in self.queries)

    @property
    def in_flight(self):
        return len(self.queries)

    def start_pull(self, rank, now):
        self.pull_ends[rank] = math.inf
        if self.pulls[rank]:
            sequence = self.pulls[rank][0]
            num_lacking = len(sequence.tokens) - 1 - sequence.num_computed
            self.pull_ends[rank] = now + self.costs.transfer_ms(num_lacking)

    def wake(self, now):
        if self.step:
            return
        for sequence in self.pulled:
            self.scheduler.end_pull(sequence, arrived=True)
            self.expected.pop(sequence, None)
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
    def __init__(self, groups, bounds, queries, concurrency=None, admission=None, texts=None):
        """`texts` has each query's tokens: its prompt's, and then those that are generated."""
        lens = queries.prompt_lens + queries.output_lens + 1
        self.texts = texts or [[query] * length for query, length in enumerate(lens)]
        self.workers = [Worker(group) for group in groups for _ in range(group.pool.count)]
        self.prefill = [worker for worker in self.workers if worker.role is Role.PREFILL]
        self.decode = self.workers[len(self.prefill) :]
        self.queries, self.admission, self.cached_lens = queries, admission, {}
        first, last = self.workers[0], self.workers[-1]
        is_hybrid = bool(self.prefill) and last.role is Role.AGGREGATED
        self.pools = routing.Pools(
            first.pace, last.pace, is_hybrid, bounds.ttft_ms, bounds.tpot_ms, bounds.percentile
        )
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

    def _view(self, prompt, now):
        loads = [
            (w.queued, w.prompts.due_ms, w.last_turn, w.held, w.in_flight, w.cached(prompt))
            for w in self.workers
        ]
        return routing.Workers(len(self.prefill), now, *zip(*loads, strict=True))

    def _arrive(self, query, now):
        prompt, output = int(self.queries.prompt_lens[query]), int(self.queries.output_lens[query])
        self.sent_ms[query], tokens = now, self.texts[query][:prompt]
        view = self._view(tokens, now)
        if self.admission:
            try:
                pools = PoolLoad(self.prefill), PoolLoad(self.decode)
                hits = routing.expected_hits(self.pools, view)
                self.admission.check(now / 1000, prompt, output, *pools, hits=hits)
            except Overloaded:
                self.first_token_ms[query] = self.end_ms[query] = math.inf
                return
        index = routing.route_prompt(self.pools, view, prompt, query)
        worker = self.workers[index]
        if worker.role is Role.PREFILL:
            sequence = Sequence(tokens, 1, keeps_blocks=output > 1)
        else:
            sequence = Sequence(tokens, output)
            if self.admission:
                self.admission.record_local_prefill(prompt - view.cached[index])
        worker.num_queued_tokens[sequence] = prompt - view.cached[index]
        worker.work_ms[sequence] = routing.prompt_ms(self.pools, view, index, prompt)
        worker.last_turn = query
        worker.prompts.add(worker.work_ms[sequence], now)
        worker.expect(sequence, tokens, query)
        worker.scheduler.add(sequence)

    def _end_step(self, worker, now):
        step, worker.step, worker.step_ends = worker.step, None, math.inf
        advanced = self._record(worker, step)
        for _ in range(step.gain - 1):
            self._record(worker, step.next_draft())
        for sequence in advanced:
            query = worker.queries[sequence]
            self.cached_lens.setdefault(query, sequence.num_cached_tokens)
            if worker.num_queued_tokens.pop(sequence, None):
                worker.prompts.remove(worker.work_ms.pop(sequence), now)
                worker.expected.pop(sequence, None)
            if sequence.finish_reason:
                del worker.queries[sequence]
            if not (sequence.keeps_blocks and self.holds):
                self.first_token_ms.setdefault(query, now)
            if sequence.keeps_blocks:
                self._hand_off(worker, sequence, query, now)
            elif sequence.finish_reason:
                self.end_ms[query] = now
                if self.unsent:
                    self.arrivals.append((self.unsent.popleft(), now))

    def _record(self, worker, step):
        pairs = zip(step.sequences, step.chunks, strict=True)
        tokens = [self.texts[worker.queries[s]][len(s.tokens)] for s, c in pairs if c.sampling]
        return worker.scheduler.record(step, tokens)

    def _hand_off(self, source, sequence, query, now):
        num_tokens = int(self.queries.output_lens[query]) + self.resamples
        *prompt, first_token = sequence.tokens
        handed = Sequence(list(prompt), num_tokens)
        handed.append(first_token)
        self.leases[handed] = source, sequence.blocks
        target = self.workers[routing.route_handoff(self.pools, self._view(prompt, now), query)]
        target.expect(handed, prompt, query)
        target.scheduler.add_inbound(handed)

    def _end_pull(self, worker, rank, now):
        sequence = worker.pulls[rank].popleft()
        worker.pulled.append(sequence)
        worker.start_pull(rank, now)
        if not self.resamples:
            self.first_token_ms.setdefault(worker.queries[sequence], now)
        source, blocks = self.leases.pop(sequence)
        source.scheduler.blocks.give_back(blocks)
