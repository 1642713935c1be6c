"""Engine settings from arithmetic alone: good ones at once, and where tuning starts from."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.models import bounds_of, weights_of
from harness.plan.costs.gpu_costs import TILE_ROWS
from harness.plan.costs.machines import Machine, usual_cpu_tokens
from harness.plan.costs.steady import Shape, average_step_ms, steady_state
from harness.workload.workload import Workload
from splitserve.config.deployment import EngineSettings, WorkerGroup
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.spec import PoolSpec, Spec
from splitserve.errors import BadInput
from splitserve.policy.step_costs import StepCosts, StepWork

# Token budgets. GPU kernels work in tiles of 128 or 256 rows, so the larger ones fill whole tiles.
BUDGETS = (
    *(4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536),
    *(1792, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 8192, 12288, 16384),
)
_USUAL_SEQ_LEN = 8192
_USUAL_REQUEST = (512, 256)  # assumed when there is no workload
_NEAR_BEST = 0.99
# MLPerf's split submissions leave a prefill worker more room, for its transfer buffers.
_KV_FRACTION, _PREFILL_KV_FRACTION = 0.95, 0.85
_UNPLANNED_KV_FRACTION = 0.9


class DoesNotFit(BadInput):
    """A worker's memory cannot hold the weights and the longest request."""


class Knobs(NamedTuple):
    """What tuning may change."""

    max_num_tokens: int
    max_batch_size: int


def overrides_for(spec: Spec, role: Role) -> PoolSpec:
    """The user's settings for a pool: its own table's, else the spec's."""
    table = spec.prefill if role is Role.PREFILL else spec.decode
    return PoolSpec(
        max_batch_size=table.max_batch_size or spec.max_batch_size,
        max_num_tokens=table.max_num_tokens or spec.max_num_tokens,
        kv_blocks=table.kv_blocks or spec.kv_blocks,
        engine=_merged(spec.engine, table.engine),
    )


def _merged(base: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in extra.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both else value
    return merged


def unplanned_groups(
    spec: Spec, layout: Layout, workload: Workload | None, context: int | None
) -> tuple[WorkerGroup, ...]:
    """Cautious settings for a model whose costs and memory are unknown."""
    longest = workload.longest_request if workload else 0
    max_seq_len = spec.max_seq_len or max(longest, min(context or _USUAL_SEQ_LEN, _USUAL_SEQ_LEN))
    groups = []
    for pool in layout.pools:
        given, block_size = overrides_for(spec, pool.role), spec.block_size or 32
        batch = given.max_batch_size or min(256, given.max_num_tokens or 256)
        engine = EngineSettings(
            max_batch_size=batch,
            max_num_tokens=given.max_num_tokens or max(max_seq_len, 2 * batch),
            max_seq_len=max_seq_len,
            block_size=block_size,
            num_blocks=given.kv_blocks or 16 * -(-max_seq_len // block_size),
            kv_fraction=spec.kv_fraction or _UNPLANNED_KV_FRACTION,
            stream_interval=spec.stream_interval or 1,
            extra=given.engine,
        )
        groups.append(WorkerGroup(pool=pool, engine=engine))
    return tuple(groups)


def _alone_ms(costs: StepCosts, prompt: float, budget: int) -> float:
    """The time to prefill one prompt on an idle worker."""
    num_full, rest = divmod(math.ceil(prompt), budget)
    chunks_ms = num_full * costs.step_ms(StepWork(budget)) + prompt**2 / 2 * costs.pair_ms
    return chunks_ms + bool(rest) * costs.step_ms(StepWork(rest))


class Sizer:
    """Settings for one spec and workload. The user's own always win."""

    def __init__(self, spec: Spec, machine: Machine, workload: Workload | None) -> None:
        self.spec, self.machine = spec, machine
        context = machine.config.max_position_embeddings
        if spec.max_seq_len and spec.max_seq_len > context:
            raise BadInput(
                f"--max-seq-len {spec.max_seq_len} is more than {spec.model}'s context "
                f"of {context:,} tokens"
            )
        self._needed = max(spec.max_seq_len or 2, workload.longest_request if workload else 2)
        self._wanted = max(self._needed, 0 if spec.max_seq_len else min(context, _USUAL_SEQ_LEN))
        if workload:
            self.shape = Shape.of(workload.prompt_lens, workload.output_lens)
        else:
            prompt, output = (np.array([min(n, self._wanted // 2)]) for n in _USUAL_REQUEST)
            self.shape = Shape.of(prompt, output)
        bounds = bounds_of(spec)
        self.ttft_ms, self.tpot_ms = bounds.ttft_ms, bounds.tpot_ms
        if spec.scenario == "offline":
            self.ttft_ms = self.tpot_ms = math.inf
        self._knobs: dict[tuple[Role, int, StepCosts], Knobs] = {}

    def groups(self, layout: Layout) -> tuple[WorkerGroup, ...]:
        groups = []
        for pool in layout.pools:
            costs = self.machine.costs(layout, pool, self.shape)
            key = (pool.role, pool.tp, costs)
            if key not in self._knobs:
                self._knobs[key] = self._first_knobs(pool, costs)
            groups.append(self.group(pool, costs, self._knobs[key]))
        return tuple(groups)

    def fitting_tps(self) -> list[int]:
        """The tensor-parallel sizes at which a worker of any role holds the longest request."""
        fitting = []
        for tp in self.machine.tp_sizes():
            with contextlib.suppress(DoesNotFit):
                for role in (Role.PREFILL, Role.DECODE):
                    given = overrides_for(self.spec, role)
                    budget = given.max_num_tokens or max(
                        self.budgets()[0], given.max_batch_size or 0
                    )
                    batch = min(given.max_batch_size or budget, budget)
                    self._memory(Pool(role, 1, tp), given.kv_blocks, budget, batch)
                fitting.append(tp)
        return fitting

    def budgets(self) -> list[int]:
        """TensorRT-LLM cuts prompts at whole blocks, so on a GPU a step must hold several."""
        least = 0 if self.spec.device == "cpu" else 4 * self.block_size
        most = max(least, self.machine.most_num_tokens)
        return [budget for budget in BUDGETS if least <= budget <= most]

    @property
    def block_size(self) -> int:
        return self.spec.block_size or self.machine.block_size

    def group(self, pool: Pool, costs: StepCosts, knobs: Knobs) -> WorkerGroup:
        given = overrides_for(self.spec, pool.role)
        budget = given.max_num_tokens or max(knobs.max_num_tokens, given.max_batch_size or 0)
        batch = given.max_batch_size or min(knobs.max_batch_size, budget)
        num_blocks, kv_fraction = self._memory(pool, given.kv_blocks, budget, min(batch, budget))
        engine = EngineSettings(
            max_batch_size=batch,
            max_num_tokens=budget,
            max_seq_len=min(self._wanted, num_blocks * self.block_size),
            block_size=self.block_size,
            num_blocks=num_blocks,
            kv_fraction=kv_fraction,
            stream_interval=self.spec.stream_interval or 1,
            extra=given.engine,
        )
        return WorkerGroup(pool=pool, engine=engine, costs=costs)

    def fitting_batch(self, group: WorkerGroup) -> int:
        """As many requests as the KV holds on average: more would only be preempted."""
        held = self.shape.prompt if group.pool.role is Role.PREFILL else self.shape.held
        fitting = int(group.engine.num_blocks / (held / self.block_size + 0.5))
        return min(self.machine.most_batch_size, max(8, fitting - fitting % 8))

    def _memory(
        self, pool: Pool, kv_blocks: int | None, budget: int, batch: int
    ) -> tuple[int, float]:
        """The KV blocks, and the share of free memory that gives TensorRT-LLM as many."""
        spec, size = self.spec, self.block_size
        if kv_blocks and kv_blocks * size < self._needed:
            raise BadInput(
                f"--kv-blocks {kv_blocks} holds {kv_blocks * size:,} tokens, but the longest "
                f"request has {self._needed:,}: give at least {-(-self._needed // size)}"
            )
        usual = _PREFILL_KV_FRACTION if pool.role is Role.PREFILL else _KV_FRACTION
        fraction = spec.kv_fraction or usual
        free = self.machine.free_tokens(pool.tp, budget, batch)
        if free is None:
            num_tokens = max(usual_cpu_tokens(self.machine.config), self._needed)
            return kv_blocks or -(-num_tokens // size), fraction
        num_blocks = int(free * fraction / size)
        worker = f"one {spec.device}" if pool.tp == 1 else f"{pool.tp} x {spec.device}"
        if not free:
            raise DoesNotFit(f"{spec.model} with {weights_of(spec)} weights does not fit {worker}")
        if kv_blocks and kv_blocks * size >= 0.99 * free:
            raise DoesNotFit(f"--kv-blocks {kv_blocks}: {worker} has room for {num_blocks}")
        if kv_blocks:
            return kv_blocks, math.ceil(1e4 * kv_blocks * size / free) / 1e4
        if num_blocks * size < self._needed:
            raise DoesNotFit(
                f"the longest request ({self._needed:,} tokens) does not fit {worker}, which has "
                f"room for {num_blocks * size:,} beside the weights"
            )
        return num_blocks, fraction

    def _first_knobs(self, pool: Pool, costs: StepCosts) -> Knobs:
        most_batch, options = self.machine.most_batch_size, list[WorkerGroup]()
        for budget in self.budgets():
            try:
                options.append(self.group(pool, costs, Knobs(budget, most_batch)))
            except DoesNotFit:
                if not options:
                    raise
        best = self._best_option(options)
        batch = self.fitting_batch(best)
        if pool.role is Role.DECODE and batch > TILE_ROWS and self.shape.decodes:
            # A full batch that is just past a tile pays for the whole of the next.
            sizes = np.array([batch, batch - batch % TILE_ROWS])
            step_ms = average_step_ms(costs, self.shape, 0 * sizes, sizes / self.shape.decodes)
            batch = int(sizes[(sizes / step_ms).argmax()])
        return Knobs(best.engine.max_num_tokens, batch)

    def _best_option(self, options: Sequence[WorkerGroup]) -> WorkerGroup:
        """The smallest budget that is nearly the fastest, among those that keep the bounds."""
        role, shape = options[0].pool.role, self.shape
        tpot_ms = math.inf if role is Role.PREFILL else self.tpot_ms
        scores = []
        for option in options:
            assert option.costs is not None
            steady, budget = steady_state(option, shape, tpot_ms), option.engine.max_num_tokens
            if role is Role.DECODE:
                scores.append(((0.0, 0.0), steady.qps))
                continue
            room = max(budget - steady.batch, min(self.block_size, budget))
            prefills, generations = room / shape.prompt, steady.batch / max(shape.decodes, 1)
            full = average_step_ms(option.costs, shape, np.array(prefills), np.array(generations))
            # A long prompt waits for the step under way, and for about one other prompt.
            ttft_ms = (1.5 + (shape.long_prompt + shape.prompt) / room) * float(full)
            excess = max(ttft_ms / self.ttft_ms, float(full) / tpot_ms, 1.0) - 1
            # A budget that is late even on an idle worker has no valid rate at all.
            idle = max(_alone_ms(option.costs, shape.long_prompt, budget) / self.ttft_ms, 1.0)
            scores.append(((round(math.log(idle), 2), round(excess, 1)), steady.qps))
        least = min(excess for excess, _ in scores)
        fastest = max(qps for excess, qps in scores if excess == least)
        index = next(
            index
            for index, (excess, qps) in enumerate(scores)
            if excess == least and qps >= _NEAR_BEST * fastest
        )
        # Steps vary around the average one, so the budget needs room above it where that is free.
        # In Offline they are all full.
        for _ in range(0 if self.spec.scenario == "offline" else 2):
            if index + 1 < len(options) and scores[index + 1][0] == least:
                index += 1
        return options[index]
