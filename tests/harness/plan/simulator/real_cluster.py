"""The engine's real schedulers and the router's real dispatcher, stepped on a virtual clock."""

import math
from collections import deque
from itertools import takewhile

from splitserve.config.layout import Role
from splitserve.engine.block_hashes import block_hashes
from splitserve.engine.ranks import WorkerScheduler
from splitserve.engine.sequence import Sequence
from splitserve.policy import bookkeeping, dispatcher
from splitserve.policy.books import NONE, TenantLoad, Ticket, WorkerLoad, count_workers, open_books


class Worker:
    def __init__(self, group):
        self.role, self.costs, num_ranks = group.pool.role, group.costs, group.pool.attention_dp
        self.scheduler = WorkerScheduler(group)
        self.step, self.step_ends = None, math.inf
        self.pulls, self.pull_ends = [deque() for _ in range(num_ranks)], [math.inf] * num_ranks
        self.pulled, self.loading = [], set()
        self.queries = {}  # sequence -> query number
        self.engine = group.engine
        self.expected = {}  # hashes of the prompts that it has yet to compute or pull

    def cached(self, prompt):
        """As a router with an index that is never stale would have it."""
        if not self.engine.prefix_caching:
            return 0, 0
        ranks, size = self.scheduler.blocks.ranks, self.engine.block_size
        device = set().union(*self.expected.values(), *(rank.published for rank in ranks))
        host = set().union(*(rank.host.hashes for rank in ranks if rank.host))
        hashes = block_hashes(prompt[:-1], size)
        return [size * len(list(takewhile(tier.__contains__, hashes))) for tier in (device, host)]

    def expect(self, sequence, prompt, query):
        self.queries[sequence] = query
        if self.engine.prefix_caching:
            self.expected[sequence] = block_hashes(prompt, self.engine.block_size)

    def start_pull(self, rank, now):
        self.pull_ends[rank] = math.inf
        if self.pulls[rank]:
            sequence = self.pulls[rank][0]
            num_lacking = len(sequence.tokens) - 1 - sequence.num_computed
            self.pull_ends[rank] = now + self.costs.transfer_ms(num_lacking)
            if sequence in self.loading:
                num_lacking = (
                    sequence.num_computed - sequence.num_published * self.engine.block_size
                )
                self.pull_ends[rank] = now + num_lacking * self.costs.host_token_ms

    def wake(self, now):
        if self.step:
            return
        for sequence in self.pulled:
            self.scheduler.end_pull(sequence, arrived=True)
            self.expected.pop(sequence, None)
        self.pulled.clear()
        step = self.scheduler.schedule()
        self.loading.update(step.to_load)
        resumed = [each for each in step.to_load if each.has_run or each.num_generated]
        for sequence in dict.fromkeys((*resumed, *step.to_pull, *step.to_load)):
            self.pulls[sequence.rank].append(sequence)
        for rank, ends in enumerate(self.pull_ends):
            if ends == math.inf:
                self.start_pull(rank, now)
        if step.chunks:
            self.step, self.step_ends = step, now + self.costs.step_ms(step.work())


class RealCluster:
    def __init__(self, groups, bounds, queries, concurrency=None, may_refuse=False, texts=None):
        """`texts` has each query's tokens: its prompt's, and then those that are generated."""
        lens = queries.prompt_lens + queries.output_lens + 1
        self.texts = texts or [[query] * length for query, length in enumerate(lens)]
        self.workers = [Worker(group) for group in groups for _ in range(group.pool.count)]
        self.queries, self.cached_lens, self.host_lens = queries, {}, {}
        unqueued = math.inf if concurrency else 0
        self.books = books = open_books(groups, bounds, concurrency=unqueued, may_refuse=may_refuse)
        books.workers.extend(WorkerLoad(int(w.role is not Role.PREFILL)) for w in self.workers)
        books.tickets.extend(Ticket(int(length)) for length in queries.prompt_lens)
        books.tenants.append(TenantLoad())
        count_workers(books)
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
            arrival_ms = self.arrivals[0][1] if self.arrivals else math.inf
            wake_ms = self.books.state[0].wake_ms
            if wake_ms <= min(now, arrival_ms) and wake_ms < math.inf:
                self._dispatch(now := wake_ms)
            elif arrival_ms < now:
                query, now = self.arrivals.popleft()
                self.sent_ms[query] = now
                self._look_up(query)
                if dispatcher.arrive(self.books, query, now) != dispatcher.WAIT:
                    self.first_token_ms[query] = self.end_ms[query] = math.inf
            elif now == math.inf:
                return
            elif rank < 0:
                self._end_step(self.workers[index], now)
            else:
                self._end_pull(self.workers[index], rank, now)
            for worker in self.workers:
                worker.wake(now)

    def _look_up(self, query):
        prompt = self.texts[query][: self.queries.prompt_lens[query]]
        for worker, load in zip(self.workers, self.books.workers, strict=True):
            bookkeeping.note_cached(self.books, load, *worker.cached(prompt))
        return prompt

    def _dispatch(self, now):
        while (query := dispatcher.next_in_line(self.books, now)) != NONE:
            tokens, output = self._look_up(query), int(self.queries.output_lens[query])
            if (index := dispatcher.decide(self.books, query, now)) == dispatcher.WAIT:
                return
            if index < 0:
                self.first_token_ms[query] = self.end_ms[query] = math.inf
                continue
            worker = self.workers[index]
            if worker.role is Role.PREFILL:
                sequence = Sequence(tokens, 1, keeps_blocks=output > 1)
            else:
                sequence = Sequence(tokens, output)
            worker.expect(sequence, tokens, query)
            worker.scheduler.add(sequence)

    def _end_step(self, worker, now):
        step, worker.step, worker.step_ends = worker.step, None, math.inf
        self._record(worker, step, now)
        for _ in range(step.gain - 1):
            self._record(worker, step.next_draft(), now)

    def _record(self, worker, step, now):
        pairs = zip(step.sequences, step.chunks, strict=True)
        tokens = [self.texts[worker.queries[s]][len(s.tokens)] for s, c in pairs if c.sampling]
        advanced, books = worker.scheduler.record(step, tokens), self.books
        if worker.role is not Role.PREFILL:
            bookkeeping.generated(books, self.workers.index(worker), len(advanced))
        for sequence in advanced:
            query = worker.queries[sequence]
            if query not in self.cached_lens:
                self.cached_lens[query] = sequence.num_cached_tokens
                self.host_lens[query] = sequence.num_host_tokens
                bookkeeping.prefilled(books, query, now)
                worker.expected.pop(sequence, None)
            if sequence.finish_reason:
                del worker.queries[sequence]
            if not (sequence.keeps_blocks and self.holds):
                self.first_token_ms.setdefault(query, now)
            if sequence.keeps_blocks:
                self._hand_off(worker, sequence, query, now)
            elif sequence.finish_reason:
                self.end_ms[query], answer = now, int(self.queries.output_lens[query])
                bookkeeping.leave(books, query, sequence.num_generated, answer, now)
                if self.unsent:
                    self.arrivals.append((self.unsent.popleft(), now))

    def _hand_off(self, source, sequence, query, now):
        num_tokens = int(self.queries.output_lens[query]) + self.resamples
        *prompt, first_token = sequence.tokens
        handed = Sequence(list(prompt), num_tokens)
        handed.append(first_token)
        self.leases[handed] = source, sequence.blocks
        self._look_up(query)
        target = self.workers[index := bookkeeping.hand_off(self.books, query, now)]
        bookkeeping.generated(self.books, index, 1)
        target.expect(handed, prompt, query)
        target.scheduler.add_inbound(handed)

    def _end_pull(self, worker, rank, now):
        sequence = worker.pulls[rank].popleft()
        worker.start_pull(rank, now)
        if sequence in worker.loading:
            worker.loading.remove(sequence)
            worker.scheduler.end_load(sequence)
            return
        worker.pulled.append(sequence)
        if not self.resamples:
            self.first_token_ms.setdefault(worker.queries[sequence], now)
        source, blocks = self.leases.pop(sequence)
        source.scheduler.blocks.give_back(blocks)
