"""A pool's engine settings, for given limits on a step or for a first guess at those."""

import contextlib
from bisect import bisect_left
from functools import cached_property

from msgspec import structs

from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.token_budget import BUDGETS, BatchLimits, without_transfer
from harness.plan.pools import Groups
from harness.plan.question import Question
from harness.plan.settings.kv_pool import DoesNotFit, WorkerMemory
from splitserve.config.deployment import LOW_LATENCY_TOKENS, EngineSettings, WorkerGroup
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.worker_shape import WorkerShape
from splitserve.policy.step_costs import StepCosts

_Worker = tuple[Role, WorkerShape, StepCosts, int]  # and its block size
_BATCH_STEP = 8  # of one attention-dp rank


class EngineSettingsChooser:
    """The user's own settings always win."""

    def __init__(self, question: Question) -> None:
        self._question, self._choices, self._load = question, question.choices, question.load
        self._request = question.load.request  # step costs and memory do not depend on hits
        self._longest = question.load.workload.longest_request
        self._least_seq_len = max(self._choices.max_seq_len or 0, self._longest)
        self._options: dict[_Worker, list[WorkerGroup]] = {}
        self._first_guesses: dict[tuple[_Worker, MeanRequest], EngineSettings] = {}

    def groups(self, layout: Layout) -> Groups:
        """Raises DoesNotFit if a worker cannot hold the weights and the longest request."""
        return tuple(self.group(layout, pool) for pool in layout.pools)

    def group(self, layout: Layout, pool: Pool) -> WorkerGroup:
        machine = self._question.machine(pool)
        costs = machine.costs(layout, pool, self._request)
        block_size = machine.block_size_of(layout)
        key = (pool.role, pool.shape(machine.device), without_transfer(costs), block_size)
        if key not in self._options:
            self._options[key] = self._with_each_budget(pool, costs, block_size)
        options = self._options[key]
        request = self._load.reuse.request((structs.replace(options[0], pool=pool),))
        if (key, request) not in self._first_guesses:
            limits = self._load.first_limits(
                options, request, lambda group: self.fitting_batch(group, request)
            )
            self._first_guesses[key, request] = self.with_limits(options[0], limits).engine
        holds = self._choices.holds_first_token(layout, pool)
        engine = self._first_guesses[key, request]
        return WorkerGroup(pool=pool, engine=engine, costs=costs, holds_first_token=holds)

    @cached_property
    def fitting_shapes(self) -> list[WorkerShape]:
        """The workers, smallest first, that hold the longest request in any role."""
        fitting = []
        for worker in (w for machine in self._question.machines for w in machine.worker_shapes()):
            with contextlib.suppress(DoesNotFit):
                for role in (Role.PREFILL, Role.DECODE):
                    pool = self._question.pool(role, 1, worker)
                    budget = self.budgets(pool)[0]
                    memory = self._memory(pool, self._allowed(pool, BatchLimits(budget, 1)))
                    memory.kv_pool(self._longest, self._least_seq_len)
                fitting.append(worker)
        return sorted(fitting, key=lambda worker: worker.num_devices)

    def budgets(self, pool: Pool) -> list[int]:
        """TensorRT-LLM cuts prompts at whole blocks, so on a GPU a step must hold several.

        None takes half of the KV for its buffers, which would cut the context to the sample's.
        """
        machine = self._question.machine(pool)
        least = 0 if machine.device == "cpu" else 4 * machine.block_size
        most = max(least, machine.most_limits.max_num_tokens)
        if pool.role is Role.DECODE and self._is_low_latency(pool):
            most = LOW_LATENCY_TOKENS
        ladder = [budget * pool.attention_dp for budget in BUDGETS if least <= budget <= most]
        half = self._num_blocks(pool, BatchLimits(ladder[0], 1)) / 2

        def is_too_large(budget: int) -> bool:
            return self._num_blocks(pool, BatchLimits(budget, 1)) < half

        return ladder[: bisect_left(ladder, True, key=is_too_large)]

    def most_batch_size(self, pool: Pool) -> int:
        most = self._question.machine(pool).most_limits.max_batch_size
        if self._is_low_latency(pool):
            most = LOW_LATENCY_TOKENS // (1 + self._choices.num_drafts)
        return (most - most % _BATCH_STEP) * pool.attention_dp

    def batch_within(self, pool: Pool, budget: int) -> int:
        """The most requests that one step can feed, with their drafts."""
        ranks = pool.attention_dp
        return max(budget // (1 + self._choices.num_drafts) // ranks, 1) * ranks

    def fitting_batch(self, group: WorkerGroup, request: MeanRequest) -> int:
        """As many requests as the KV holds on average: more would only be preempted.

        A larger batch leaves less KV, since the engine's graphs and buffers grow with it.
        """
        pool, engine = group.pool, group.engine
        held = request.whole_prompt if pool.role is Role.PREFILL else request.held
        blocks_each = max(held - request.common, 1) / engine.block_size + 0.5
        if engine.state_blocks:  # its blocks may be longer than the whole request
            blocks_each = max(blocks_each, 1) + engine.state_blocks

        def overflows(batch: int) -> bool:
            limits = self._allowed(pool, BatchLimits(budget, batch))
            memory = self._memory(pool, limits, engine.block_size)
            return batch * blocks_each > memory.num_blocks(self._least_seq_len) or (
                memory.states.is_reserved and not memory.leaves_context(self._least_seq_len)
            )

        budget, step = engine.max_num_tokens, _BATCH_STEP * pool.attention_dp
        most = self.most_batch_size(pool)
        num_steps = bisect_left(range(step, most + step, step), True, key=overflows)
        return min(most, max(num_steps, 1) * step)

    def with_limits(self, group: WorkerGroup, limits: BatchLimits) -> WorkerGroup:
        """Raises DoesNotFit if such steps would leave too little memory for the KV."""
        pool, block_size, max_seq_len = group.pool, group.engine.block_size, self._least_seq_len
        if self._memory(pool, limits, block_size).states.is_reserved:
            # Each further place in the batch would take its state's room from the KV.
            engine = structs.replace(group.engine, max_num_tokens=limits.max_num_tokens)
            request = self._load.reuse.request((group,))
            fitting = self.fitting_batch(structs.replace(group, engine=engine), request)
            limits = BatchLimits(limits.max_num_tokens, min(limits.max_batch_size, fitting))
        limits = self._allowed(pool, limits)
        if not self._choices.max_seq_len:
            max_seq_len = max(max_seq_len, self._memory(pool, limits, block_size).offered_context())
        return structs.replace(group, engine=self._engine(pool, limits, block_size, max_seq_len))

    def _engine(
        self, pool: Pool, limits: BatchLimits, block_size: int, max_seq_len: int
    ) -> EngineSettings:
        machine, memory = self._question.machine(pool), self._memory(pool, limits, block_size)
        kv = memory.kv_pool(self._longest, max_seq_len)
        worker, num_kv_tokens = pool.shape(machine.device), kv.num_blocks * block_size
        shares = machine.memory_shares(worker, num_kv_tokens, self._request) or (None, None)
        return self._choices.engine_settings(
            pool.role,
            **limits._asdict(),
            max_seq_len=max_seq_len,
            block_size=block_size,
            state_blocks=memory.states.num_blocks,
            state_interval=memory.states.interval,
            num_blocks=kv.num_blocks,
            kv_fraction=kv.fraction,
            host_cache_gb=machine.host_cache_gb,
            host_blocks=machine.host_blocks(worker, block_size, self._request),
            draft_method=machine.draft_method,
            weights_share=shares[0],
            kv_share=shares[1],
            experts=machine.expert_kernels(pool),
            stream_interval=machine.stream_interval(self._request),
            kv_dtype=machine.kv_dtype,
        )

    def _allowed(self, pool: Pool, wanted: BatchLimits) -> BatchLimits:
        """The user's limits where there are any, and a batch whose drafts fit the budget."""
        given, ranks = self._choices.pools[pool.role], pool.attention_dp
        least = (given.max_batch_size or 0) * (1 + self._choices.num_drafts)
        budget = given.max_num_tokens or max(wanted.max_num_tokens, least)
        batch = min(max(wanted.max_batch_size // ranks, 1) * ranks, self.batch_within(pool, budget))
        return BatchLimits(budget, given.max_batch_size or batch)

    def _is_low_latency(self, pool: Pool) -> bool:
        return self._question.machine(pool).expert_kernels(pool).is_low_latency(pool.role)

    def _num_blocks(self, pool: Pool, wanted: BatchLimits) -> int:
        return self._memory(pool, self._allowed(pool, wanted)).num_blocks(self._least_seq_len)

    def _memory(
        self, pool: Pool, limits: BatchLimits, block_size: int | None = None
    ) -> WorkerMemory:
        """Without a `block_size`, it has the one that the pool would have alone."""
        machine = self._question.machine(pool)
        block_size = block_size or machine.block_size_of(Layout(None, pool))
        in_effect = BatchLimits(limits.max_num_tokens, min(limits))
        return WorkerMemory(self._choices, machine, pool, in_effect, self._request, block_size)

    def _with_each_budget(self, pool: Pool, costs: StepCosts, block_size: int) -> list[WorkerGroup]:
        """Their batches are not yet chosen, so they have the memory that the least one leaves."""
        options: list[WorkerGroup] = []
        for budget in self.budgets(pool):
            least = self._allowed(pool, BatchLimits(budget, _BATCH_STEP * pool.attention_dp))
            most = self._allowed(pool, BatchLimits(budget, self.most_batch_size(pool)))
            try:
                engine = self._engine(pool, least, block_size, self._least_seq_len)
            except DoesNotFit:
                if not options:
                    raise
                break
            engine = structs.replace(engine, **most._asdict())
            options.append(WorkerGroup(pool=pool, engine=engine, costs=costs))
        return options
