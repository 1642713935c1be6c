"""The engine's real schedulers and the router's real policy, stepped on a virtual clock."""

import math
from collections import deque

from splitserve.config.layout import Role
from splitserve.engine.blocks import BlockAllocator
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence
from splitserve.policy import routing


class Worker:
    def __init__(self, group):
        engine = group.engine
        self.role, self.costs = group.pool.role, group.costs
        self.pace = routing.pace_of(group.costs, engine.max_num_tokens)
        self.allocator = BlockAllocator(engine.num_blocks, engine.block_size)
        self.scheduler = Scheduler(self.allocator, engine.max_batch_size, engine.max_num_tokens)
        self.step, self.step_ends, self.pull_ends = None, math.inf, math.inf
        self.pulls, self.pulled = deque(), []
        self.queries = {}  # sequence -> query number
        self.num_steps = 0

    @property
    def queued(self):
        return sum(len(s.tokens) for s in self.queries if not s.num_generated)

    @property
    def held(self):
        return sum(len(s.tokens) for s in self.queries)

    def start_pull(self, now):
        self.pull_ends = math.inf
        if self.pulls:
            self.pull_ends = now + self.costs.transfer_ms(len(self.pulls[0].tokens) - 1)

    def wake(self, now):
        if self.step:
            return
        for sequence in self.pulled:
            self.scheduler.end_pull(sequence, arrived=True)
        self.pulled.clear()
        while True:
            before = self.scheduler.num_preemptions
            step = self.scheduler.schedule()
            self.pulls += step.to_pull
            if step.chunks or self.scheduler.num_preemptions == before:
                break
        if self.pull_ends == math.inf:
            self.start_pull(now)
        if step.chunks:
            self.step, self.step_ends = step, now + self.costs.step_ms(step.work())
            self.num_steps += 1


class RealCluster:
    def __init__(self, groups, bounds, queries):
        self.workers = [Worker(group) for group in groups for _ in range(group.pool.count)]
        self.prefill = [worker for worker in self.workers if worker.role is Role.PREFILL]
        self.decode = self.workers[len(self.prefill) :]
        self.bounds, self.queries = bounds, queries
        self.first_token_ms, self.end_ms, self.leases = {}, {}, {}

    def run(self):
        arrivals = deque(enumerate(self.queries.arrivals_ms))
        while True:
            timers = [time for w in self.workers for time in (w.step_ends, w.pull_ends)]
            now = min(timers)
            if arrivals and arrivals[0][1] < now:
                self._arrive(*arrivals.popleft())
            elif now == math.inf:
                return
            else:
                index, is_pull = divmod(timers.index(now), 2)
                (self._end_pull if is_pull else self._end_step)(self.workers[index], now)

    def _choose_decode(self, turn):
        held, queued = [w.held for w in self.decode], [w.queued for w in self.decode]
        return self.decode[routing.choose_decode(held, queued, turn)]

    def _arrive(self, query, now):
        prompt, output = int(self.queries.prompt_lens[query]), int(self.queries.output_lens[query])
        worker = self._choose_decode(query)
        if self.prefill:
            remote = self.prefill[routing.choose_prefill([w.queued for w in self.prefill], query)]
            if worker.role is Role.DECODE or not routing.prefills_locally(
                prompt,
                remote.queued,
                worker.queued,
                worker.held,
                len(worker.queries),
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
        worker.queries[sequence] = query
        worker.scheduler.add(sequence)
        worker.wake(now)

    def _end_step(self, worker, now):
        step, worker.step, worker.step_ends = worker.step, None, math.inf
        tokens = [0 for chunk in step.chunks if chunk.sampling]
        for sequence in worker.scheduler.record(step, tokens):
            query = worker.queries[sequence]
            self.first_token_ms.setdefault(query, now)
            if sequence.finish_reason:
                del worker.queries[sequence]
                self.end_ms[query] = now
            if sequence.keeps_blocks:
                handed = Sequence(sequence.tokens[:-1], int(self.queries.output_lens[query]))
                handed.append(0)
                self.leases[handed] = worker, sequence.blocks
                target = self._choose_decode(query)
                target.queries[handed] = query
                target.scheduler.add_inbound(handed)
                target.wake(now)
        worker.wake(now)

    def _end_pull(self, worker, now):
        sequence = worker.pulls.popleft()
        worker.pulled.append(sequence)
        worker.start_pull(now)
        source, blocks = self.leases.pop(sequence)
        source.allocator.give_back(blocks)
        source.wake(now)
        worker.wake(now)
