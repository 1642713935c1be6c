"""What the planner is asked, with every default resolved. `from_spec/` makes one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from harness.plan.costs.calibration import Correction
from harness.plan.costs.machines import Machine
from harness.plan.loads.load import Load
from splitserve.config.deployment import EngineSettings
from splitserve.config.engines import EngineFacts
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.spec import PoolSpec
from splitserve.config.worker_shape import WorkerShape


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The settings that are not the planner's to tune. `None` leaves one to it."""

    engine: EngineFacts
    pools: Mapping[Role, PoolSpec]
    max_seq_len: int | None
    kv_fraction: float | None
    prefix_caching: bool
    num_drafts: int
    acceptance: float
    holds: tuple[bool, ...]  # what a split's `holds_first_token` may be, the first guess first

    def caches(self, role: Role) -> bool:
        return self.prefix_caching and (role is not Role.DECODE or self.engine.decode_can_cache)

    def engine_settings(
        self, role: Role, *, host_cache_gb: float, host_blocks: int = 0, **sized: Any
    ) -> EngineSettings:
        """Only a pool that caches and computes prompts would load from a tier of host memory."""
        caches = self.caches(role)
        has_tier = caches and role is not Role.DECODE
        return EngineSettings(
            scheduling=self.engine.scheduling,
            prefix_caching=caches,
            host_cache_gb=host_cache_gb * has_tier,
            host_blocks=host_blocks * has_tier,
            num_drafts=self.num_drafts,
            acceptance=self.acceptance,
            extra=self.pools[role].engine,
            **sized,
        )

    def holds_first_token(self, layout: Layout, pool: Pool) -> bool:
        return layout.prefill is not None and pool is layout.decode and self.holds[0]


@dataclass(frozen=True, kw_only=True)
class Question:
    machines: tuple[Machine, ...]  # the model on each kind of device
    load: Load
    choices: Choices
    can_run: Callable[[Layout], bool]  # whether the engine and the router can

    def machine(self, pool: Pool) -> Machine:
        """A pool that names no kind of device is of the first."""
        return next(each for each in self.machines if pool.device in (None, each.device))

    def pool(self, role: Role, count: int, worker: WorkerShape) -> Pool:
        device = worker.device if len(self.machines) > 1 else None
        return Pool(role, count, worker.tp, worker.ep, worker.attention_dp, device)

    # The planner's error depends on the kind of model and the engine, which all machines share.
    @property
    def error(self) -> float:
        return self.machines[0].error

    @property
    def edges(self) -> tuple[Correction, Correction]:
        return self.machines[0].edges

    def with_load(self, **changes: Any) -> "Question":
        return replace(self, load=replace(self.load, **changes))
