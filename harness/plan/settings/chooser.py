"""A pool's engine settings, for given limits on a step or for a first guess at those."""

import contextlib
from functools import cached_property

from msgspec import structs

from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.token_budget import BUDGETS, BatchLimits, without_transfer
from harness.plan.pools import Groups
from harness.plan.question import Question
from harness.plan.settings.kv_pool import DoesNotFit, WorkerMemory
from splitserve.config.deployment import EngineSettings, WorkerGroup
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.worker_shape import WorkerShape
from splitserve.policy.step_costs import StepCosts

_Worker = tuple[Role, WorkerShape, StepCosts]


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
        key = (pool.role, pool.shape(machine.device), without_transfer(costs))
        if key not in self._options:
            self._options[key] = self._with_each_budget(pool, costs)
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
                    memory = self._memory(pool, self._allowed(pool, BatchLimits(budget, budget)))
                    memory.kv_pool(self._longest, self._least_seq_len)
                fitting.append(worker)
        return sorted(fitting, key=lambda worker: worker.num_devices)

    def budgets(self, pool: Pool) -> list[int]:
        """TensorRT-LLM cuts prompts at whole blocks, so on a GPU a step must hold several."""
        machine = self._question.machine(pool)
        least = 0 if machine.device == "cpu" else 4 * machine.block_size
        most = max(least, machine.most_limits.max_num_tokens)
        return [budget * pool.attention_dp for budget in BUDGETS if least <= budget <= most]

    def most_batch_size(self, pool: Pool) -> int:
        return self._question.machine(pool).most_limits.max_batch_size * pool.attention_dp

    def batch_within(self, pool: Pool, budget: int) -> int:
        """The most requests that one step can feed, with their drafts."""
        ranks = pool.attention_dp
        return max(budget // (1 + self._choices.num_drafts) // ranks, 1) * ranks

    def fitting_batch(self, group: WorkerGroup, request: MeanRequest) -> int:
        """As many requests as the KV holds on average: more would only be preempted."""
        held = request.whole_prompt if group.pool.role is Role.PREFILL else request.held
        held = max(held - request.common, 1)
        engine, ranks = group.engine, group.pool.attention_dp
        fitting = int(engine.num_blocks / ranks / (held / engine.block_size + 0.5))
        return min(self.most_batch_size(group.pool), max(8, fitting - fitting % 8) * ranks)

    def with_limits(self, group: WorkerGroup, limits: BatchLimits) -> WorkerGroup:
        """Raises DoesNotFit if such steps would leave too little memory for the KV."""
        limits, max_seq_len = self._allowed(group.pool, limits), self._least_seq_len
        if not self._choices.max_seq_len:
            max_seq_len = max(max_seq_len, self._memory(group.pool, limits).offered_context())
        return structs.replace(group, engine=self._engine(group.pool, limits, max_seq_len))

    def _engine(self, pool: Pool, limits: BatchLimits, max_seq_len: int) -> EngineSettings:
        machine = self._question.machine(pool)
        kv = self._memory(pool, limits).kv_pool(self._longest, max_seq_len)
        worker, num_kv_tokens = pool.shape(machine.device), kv.num_blocks * machine.block_size
        shares = machine.memory_shares(worker, num_kv_tokens, self._request) or (None, None)
        return self._choices.engine_settings(
            pool.role,
            **limits._asdict(),
            max_seq_len=max_seq_len,
            block_size=machine.block_size,
            num_blocks=kv.num_blocks,
            kv_fraction=kv.fraction,
            weights_share=shares[0],
            kv_share=shares[1],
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

    def _memory(self, pool: Pool, limits: BatchLimits) -> WorkerMemory:
        machine = self._question.machine(pool)
        in_effect = BatchLimits(limits.max_num_tokens, min(limits))
        return WorkerMemory(self._choices, machine, pool, in_effect, self._request)

    def _with_each_budget(self, pool: Pool, costs: StepCosts) -> list[WorkerGroup]:
        """Their batches are not yet chosen, so they are spared a long context's tables."""
        options: list[WorkerGroup] = []
        for budget in self.budgets(pool):
            limits = self._allowed(pool, BatchLimits(budget, self.most_batch_size(pool)))
            try:
                engine = self._engine(pool, limits, self._least_seq_len)
            except DoesNotFit:
                if not options:
                    raise
                break
            options.append(WorkerGroup(pool=pool, engine=engine, costs=costs))
        return options
