"""Engine settings from arithmetic alone: good ones at once, and where tuning starts from."""

import contextlib
from functools import cached_property

import numpy as np
from msgspec import structs

from deploy.backends import backend_of
from harness.models import bounds_of, kv_dtype_of
from harness.plan.caching import has_cache
from harness.plan.costs.fitted import acceptance_of
from harness.plan.costs.gpu_costs import TILE_ROWS
from harness.plan.costs.machines import Machine
from harness.plan.costs.reuse import Reuse
from harness.plan.costs.steady import Shape, average_step_ms, tokens_a_step
from harness.plan.search.kv_pool import BatchLimits, DoesNotFit, WorkerMemory, block_size_of
from harness.plan.search.overrides import hold_choices, overrides_for
from harness.plan.search.token_budget import BUDGETS, best_budget, without_transfer
from harness.workload.workload import Workload
from splitserve.config.deployment import EngineSettings, WorkerGroup
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.spec import Spec
from splitserve.config.worker_shape import WorkerShape
from splitserve.errors import BadInput
from splitserve.policy.step_costs import StepCosts

_USUAL_REQUEST = (512, 256)  # assumed when there is no workload
_CLOSED_LOOP_BUDGET = 8192  # of a rank: the engines' own default on large GPUs

_Worker = tuple[Role, WorkerShape, StepCosts]


class Sizer:
    """Settings for one spec and workload. The user's own always win."""

    def __init__(self, spec: Spec, machine: Machine, workload: Workload | None) -> None:
        self.spec, self.machine = spec, machine
        self.block_size = block_size_of(spec, machine)
        context = machine.config.max_position_embeddings
        if spec.max_seq_len and spec.max_seq_len > context:
            raise BadInput(
                f"--max-seq-len {spec.max_seq_len} is more than {spec.model}'s context "
                f"of {context:,} tokens"
            )
        self._longest = workload.longest_request if workload else 2
        self._least_seq_len = max(spec.max_seq_len or 0, self._longest)
        self._reuse = Reuse(workload, spec.seed) if workload else None
        if self._reuse:
            self.shape = self._reuse.whole  # step costs and memory do not depend on hits
        else:
            half = max((spec.max_seq_len or context) // 2, 1)
            prompt, output = (np.array([min(n, half)]) for n in _USUAL_REQUEST)
            self.shape = Shape.of(prompt, output)
        self._options: dict[_Worker, list[WorkerGroup]] = {}
        self._first_guesses: dict[tuple[_Worker, Shape], WorkerGroup] = {}

    def groups(self, layout: Layout) -> tuple[WorkerGroup, ...]:
        groups = []
        for pool in layout.pools:
            costs = self.machine.costs(layout, pool, self.shape)
            key = (pool.role, pool.shape(self.spec.device), without_transfer(costs))
            if key not in self._options:
                self._options[key] = self._with_each_budget(pool, costs)
            shape = self.shape_on(structs.replace(self._options[key][0], pool=pool))
            if (key, shape) not in self._first_guesses:
                self._first_guesses[key, shape] = self._first_guess(self._options[key], shape)
            holds = pool is layout.decode and bool(layout.prefill) and hold_choices(self.spec)[0]
            guess = self._first_guesses[key, shape]
            groups.append(structs.replace(guess, pool=pool, costs=costs, holds_first_token=holds))
        return tuple(groups)

    def shape_on(self, *groups: WorkerGroup) -> Shape:
        """With the hits that their caches would have."""
        return self._reuse.shape(groups) if self._reuse else self.shape

    @cached_property
    def fitting_shapes(self) -> list[WorkerShape]:
        """The workers, smallest first, that hold the longest request in any role."""
        fitting = []
        for worker in self.machine.worker_shapes():
            with contextlib.suppress(DoesNotFit):
                for role in (Role.PREFILL, Role.DECODE):
                    pool = Pool.of(role, 1, worker)
                    budget = self.budgets(pool)[0]
                    memory = self._memory(pool, self._allowed(pool, BatchLimits(budget, budget)))
                    memory.kv_pool(self._longest, self._least_seq_len)
                fitting.append(worker)
        return fitting

    def budgets(self, pool: Pool) -> list[int]:
        """TensorRT-LLM cuts prompts at whole blocks, so on a GPU a step must hold several."""
        least = 0 if self.spec.device == "cpu" else 4 * self.block_size
        most = max(least, self.machine.most_num_tokens)
        return [budget * pool.attention_dp for budget in BUDGETS if least <= budget <= most]

    def most_batch_size(self, pool: Pool) -> int:
        return self.machine.most_batch_size * pool.attention_dp

    def batch_within(self, pool: Pool, budget: int) -> int:
        """The most requests that one step can feed, with their drafts."""
        ranks = pool.attention_dp
        return max(budget // (1 + self.spec.num_drafts) // ranks, 1) * ranks

    def fitting_batch(self, group: WorkerGroup, shape: Shape) -> int:
        """As many requests as the KV holds on average: more would only be preempted."""
        held = shape.whole_prompt if group.pool.role is Role.PREFILL else shape.held
        held = max(held - shape.common, 1)
        ranks = group.pool.attention_dp
        fitting = int(group.engine.num_blocks / ranks / (held / self.block_size + 0.5))
        return min(self.machine.most_batch_size, max(8, fitting - fitting % 8)) * ranks

    def with_limits(self, group: WorkerGroup, limits: BatchLimits) -> WorkerGroup:
        """Raises DoesNotFit if such steps would leave too little memory for the KV."""
        limits, max_seq_len = self._allowed(group.pool, limits), self._least_seq_len
        if not self.spec.max_seq_len:
            max_seq_len = max(max_seq_len, self._memory(group.pool, limits).offered_context())
        return structs.replace(group, engine=self._engine(group.pool, limits, max_seq_len))

    def _engine(self, pool: Pool, limits: BatchLimits, max_seq_len: int) -> EngineSettings:
        spec, kv = self.spec, self._memory(pool, limits).kv_pool(self._longest, max_seq_len)
        worker, num_kv_tokens = pool.shape(spec.device), kv.num_blocks * self.block_size
        shares = self.machine.memory_shares(worker, num_kv_tokens, self.shape) or (None, None)
        return EngineSettings(
            max_batch_size=limits.max_batch_size,
            max_num_tokens=limits.max_num_tokens,
            max_seq_len=max_seq_len,
            block_size=self.block_size,
            num_blocks=kv.num_blocks,
            kv_fraction=kv.fraction,
            weights_share=shares[0],
            kv_share=shares[1],
            scheduling=backend_of(spec).facts.scheduling,
            stream_interval=self.machine.stream_interval(self.shape),
            prefix_caching=has_cache(spec, pool.role),
            kv_dtype=spec.kv_dtype if spec.device == "cpu" else kv_dtype_of(spec),
            num_drafts=spec.num_drafts,
            acceptance=acceptance_of(spec),
            extra=overrides_for(spec, pool.role).engine,
        )

    def _allowed(self, pool: Pool, wanted: BatchLimits) -> BatchLimits:
        """The user's limits where there are any, and a batch whose drafts fit the budget."""
        given, ranks = overrides_for(self.spec, pool.role), pool.attention_dp
        fed = 1 + self.spec.num_drafts
        budget = given.max_num_tokens or max(
            wanted.max_num_tokens, (given.max_batch_size or 0) * fed
        )
        batch = min(max(wanted.max_batch_size // ranks, 1) * ranks, self.batch_within(pool, budget))
        return BatchLimits(budget, given.max_batch_size or batch)

    def _memory(self, pool: Pool, limits: BatchLimits) -> WorkerMemory:
        in_effect = BatchLimits(limits.max_num_tokens, min(limits))
        return WorkerMemory(self.spec, self.machine, pool, in_effect, self.shape)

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

    def _first_guess(self, options: list[WorkerGroup], shape: Shape) -> WorkerGroup:
        if self.spec.concurrency:
            roomy = (each for each in options if self._takes_whole_prompts(each, shape))
            best = next(roomy, options[-1])
            batch = self.fitting_batch(best, shape)
        else:
            bounds = None if self.spec.scenario == "offline" else bounds_of(self.spec)
            best = best_budget(options, shape, bounds)
            batch = self._cheapest_batch(best, shape)
        return self.with_limits(best, BatchLimits(best.engine.max_num_tokens, batch))

    def _takes_whole_prompts(self, group: WorkerGroup, shape: Shape) -> bool:
        """Whether a step holds a long prompt beside a full batch, as closed loops are run."""
        role, ranks = group.pool.role, group.pool.attention_dp
        fed = self.fitting_batch(group, shape) / ranks * (1 + self.spec.num_drafts)
        needed = fed * (role is not Role.PREFILL)
        if role is not Role.DECODE:
            needed = max(needed + shape.long_prompt, _CLOSED_LOOP_BUDGET)
        return group.engine.max_num_tokens >= needed * ranks

    def _cheapest_batch(self, group: WorkerGroup, shape: Shape) -> int:
        """A full decode batch that is just past a tile pays for the whole of the next."""
        assert group.costs is not None
        batch, tile = self.fitting_batch(group, shape), TILE_ROWS * group.pool.attention_dp
        if group.pool.role is not Role.DECODE or batch <= tile or not shape.decodes:
            return batch
        gain = tokens_a_step(group.engine.num_drafts, group.engine.acceptance)
        sizes = np.array([batch, batch - batch % tile])
        generations = sizes * gain / shape.decodes
        step_ms = average_step_ms(group.costs, shape, 0 * sizes, generations, gain)
        return int(sizes[(sizes / step_ms).argmax()])
