"""A model on this CPU, whose costs come from timing the embedded engine."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec import structs

from harness.plan.costs.calibration import Correction
from harness.plan.costs.cpu_costs import (
    BUSY_SHARE,
    Profile,
    cheap_stream_interval,
    cpu_costs,
    profile_of,
)
from harness.plan.costs.machines import Machine
from harness.plan.costs.steady import MeanRequest, average_step_ms
from harness.plan.costs.token_budget import BatchLimits
from splitserve.config.layout import Layout, Pool
from splitserve.config.model_config import ModelConfig
from splitserve.config.worker_shape import WorkerShape
from splitserve.engine.load import kv_bytes_per_token
from splitserve.errors import BadInput
from splitserve.policy.step_costs import StepCosts

_CPU_KV_BYTES = 2**30
_MOST_CPU_KV_TOKENS = 2**17
# Layouts are planned in threads, and two profiles at once would slow each other.
_PROFILING = threading.Lock()


def usual_cpu_tokens(config: ModelConfig) -> int:
    return min(_CPU_KV_BYTES // kv_bytes_per_token(config, cuda=False), _MOST_CPU_KV_TOKENS)


@dataclass(frozen=True, kw_only=True, eq=False)
class CpuMachine(Machine):
    num_cores: int
    num_devices: int  # the cores that a layout may use
    find_weights: Callable[[], Path]  # which may fetch them, so it is called only to profile
    _profiles: dict[int, Profile] = field(default_factory=dict, init=False)

    @property
    def most_limits(self) -> BatchLimits:
        """Our engine cuts a longer step into passes, so it would only delay the streams."""
        return BatchLimits(256 if self.engine.is_embedded else 512, 128)

    @property
    def error(self) -> float:
        return 0.10

    @property
    def edges(self) -> tuple[Correction, Correction]:
        return Correction.of(0.85), Correction.of(1.25)

    def worker_shapes(self) -> list[WorkerShape]:
        return [WorkerShape("cpu", tp) for tp in (1, 2, 4, 8) if tp <= self.num_cores]

    def request_tokens(
        self, worker: WorkerShape, max_num_tokens: int, request: MeanRequest, length: int
    ) -> float:
        """vLLM gives windowed layers blocks of their own, out of the same count."""
        has_windows = any(map(self.config.window, range(self.config.num_hidden_layers)))
        return length * (2 if has_windows and self.engine.pools_windows else 1)

    def token_bytes(self, worker: WorkerShape, request: MeanRequest) -> float:
        return kv_bytes_per_token(self.config, cuda=False, kv_dtype=self.kv_dtype)

    def costs(self, layout: Layout, pool: Pool, request: MeanRequest) -> StepCosts:
        if pool.ep > 1 or pool.attention_dp > 1:
            raise BadInput(f"layout {layout}: {pool.suffix} is for GPUs; on a CPU use tp")
        kernels = self._engine_costs(min(pool.tp, self.num_cores))
        interval = self.stream_interval(request)
        costs = cpu_costs(kernels, layout, pool, request, interval, self.num_cores)
        costs = self.correction.for_layout(layout).apply(costs)
        crowding = layout.num_devices / self.num_devices  # oversubscribed workers take turns
        return Correction.of(crowding).apply(costs) if crowding > 1 else costs

    def stream_interval(self, request: MeanRequest) -> int:
        return self.given_interval or cheap_stream_interval(self._engine_costs(1), request)

    def limit_qps(self, request: MeanRequest) -> float:
        """Every token at the best rate that the kernels were profiled at."""
        many = np.array([1e6])
        costs = self.correction.apply(self._engine_costs(1))
        costs = Correction.of(min(1.0, self.correction.split_factor)).apply(costs)
        return float(1000 * many[0] / average_step_ms(costs, request, many, many)[0])

    def notes(self) -> list[str]:
        if not any(profile.others_share > BUSY_SHARE for profile in self._profiles.values()):
            return []
        return [
            "This CPU was busy while the engine was profiled, so the plan may be too slow. "
            "The profile is taken again after ten minutes."
        ]

    def _engine_costs(self, num_cores: int) -> StepCosts:
        costs, engine = self._profile(num_cores).costs, self.engine
        step_ms = engine.cpu_layer_ms * self.config.num_hidden_layers
        return structs.replace(
            costs,
            dense_ms=tuple(ms + step_ms for ms in costs.dense_ms),
            decode_ms=costs.decode_ms + engine.cpu_decode_ms,
        )

    def _profile(self, tp: int) -> Profile:
        with _PROFILING:
            if tp not in self._profiles:
                folder = self.find_weights()
                self._profiles[tp] = profile_of(folder, self.weights, self.kv_dtype, tp)
            return self._profiles[tp]
