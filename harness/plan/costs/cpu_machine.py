"""A model on this CPU, whose costs come from timing the embedded engine."""

import os
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec import structs

from harness.models import PRESETS, checkpoint_of, weights_of
from harness.plan.costs.calibration import Correction
from harness.plan.costs.cpu_costs import (
    BUSY_SHARE,
    Profile,
    cheap_stream_interval,
    cpu_costs,
    profile_of,
)
from harness.plan.costs.steady import Shape, average_step_ms
from splitserve.config.engines import ENGINES
from splitserve.config.layout import Layout, Pool
from splitserve.config.model_config import ModelConfig
from splitserve.config.spec import Spec
from splitserve.config.worker_shape import WorkerShape
from splitserve.engine.load import check_supported, kv_bytes_per_token
from splitserve.errors import BadInput
from splitserve.hub import locate
from splitserve.policy.step_costs import StepCosts

_CPU_KV_BYTES = 2**30
_MOST_CPU_KV_TOKENS = 2**17


def usual_cpu_tokens(config: ModelConfig) -> int:
    return min(_CPU_KV_BYTES // kv_bytes_per_token(config, cuda=False), _MOST_CPU_KV_TOKENS)


class CpuMachine:
    block_size = 16
    most_batch_size = 128
    error = 0.10
    edges = (Correction.of(0.85), Correction.of(1.25))

    def __init__(self, spec: Spec, config: ModelConfig) -> None:
        self.config, self.correction = config, Correction()
        # Our engine cuts a longer step into passes, so it would only delay the streams.
        self.most_num_tokens = 256 if ENGINES[spec.resolved_backend].is_embedded else 512
        self._spec = spec
        self._num_cores = len(os.sched_getaffinity(0))
        self._profiles: dict[int, Profile] = {}

    def worker_shapes(self) -> list[WorkerShape]:
        return [WorkerShape("cpu", tp) for tp in (1, 2, 4, 8) if tp <= self._num_cores]

    def kv_tokens(
        self,
        worker: WorkerShape,
        max_num_tokens: int,
        max_batch_size: int,
        shape: Shape,
        max_seq_len: int,
    ) -> float | None:
        return None

    def request_tokens(
        self, worker: WorkerShape, max_num_tokens: int, shape: Shape, length: int
    ) -> float:
        """vLLM gives windowed layers blocks of their own, out of the same count."""
        has_windows = any(map(self.config.window, range(self.config.num_hidden_layers)))
        return length * (
            2 if has_windows and ENGINES[self._spec.resolved_backend].pools_windows else 1
        )

    def costs(self, layout: Layout, pool: Pool, shape: Shape) -> StepCosts:
        if pool.ep > 1 or pool.attention_dp > 1:
            raise BadInput(f"layout {layout}: {pool.suffix} is for GPUs; on a CPU use tp")
        kernels = self._engine_costs(min(pool.tp, self._num_cores))
        interval = self.stream_interval(shape)
        costs = cpu_costs(kernels, layout, pool, shape, interval, self._num_cores)
        costs = self.correction.for_layout(layout).apply(costs)
        # Oversubscribed workers take turns, and so do a worker's threads with one that polls.
        crowding = max(1.0, layout.num_devices / (self._spec.devices or self._num_cores))
        if layout.prefill and ENGINES[self._spec.resolved_backend].polls_for_transfers:
            crowding *= (pool.tp + 1) / pool.tp
        return Correction.of(crowding).apply(costs) if crowding > 1 else costs

    def stream_interval(self, shape: Shape) -> int:
        """Token by token, unless a workload is to be served with no core left for the frontend."""
        spec = self._spec
        has_spare_core = spec.replicas * (spec.devices or self._num_cores) < self._num_cores
        if spec.stream_interval or not spec.workload or has_spare_core:
            return spec.stream_interval or 1
        return cheap_stream_interval(self._engine_costs(1), shape)

    def limit_qps(self, shape: Shape) -> float:
        """Every token at the best rate that the kernels were profiled at."""
        many = np.array([1e6])
        costs = self.correction.apply(self._engine_costs(1))
        costs = Correction.of(min(1.0, self.correction.split_factor)).apply(costs)
        return float(1000 * many[0] / average_step_ms(costs, shape, many, many)[0])

    def memory_shares(
        self, worker: WorkerShape, num_kv_tokens: int, shape: Shape
    ) -> tuple[float, float] | None:
        return None

    def notes(self) -> list[str]:
        spec, notes = self._spec, []
        if ENGINES[spec.resolved_backend].cpu_layer_ms and not spec.calibration:
            notes.append(
                f"On a CPU, {spec.resolved_backend} is planned from the embedded engine's profile "
                "and a fixed overhead: `splitserve calibrate` on a sweep corrects that."
            )
        if any(profile.others_share > BUSY_SHARE for profile in self._profiles.values()):
            notes.append(
                "This CPU was busy while the engine was profiled, so the plan may be too slow. "
                "The profile is taken again after ten minutes."
            )
        return notes

    def _engine_costs(self, num_cores: int) -> StepCosts:
        costs, engine = self._profile(num_cores).costs, ENGINES[self._spec.resolved_backend]
        step_ms = engine.cpu_layer_ms * self.config.num_hidden_layers
        return structs.replace(
            costs,
            dense_ms=tuple(ms + step_ms for ms in costs.dense_ms),
            decode_ms=costs.decode_ms + engine.cpu_decode_ms,
        )

    def _profile(self, tp: int) -> Profile:
        if tp not in self._profiles:
            spec = self._spec
            self._profiles[tp] = profile_of(self._folder, weights_of(spec), spec.kv_dtype, tp)
        return self._profiles[tp]

    @cached_property
    def _folder(self) -> Path:
        spec = self._spec
        if spec.model in PRESETS and not spec.checkpoint:
            raise BadInput(
                f"{spec.model} on a CPU is planned by running it: give its weights with "
                "--checkpoint, or name a GPU with --device, such as --device rtx-pro-6000"
            )
        source = Path(checkpoint_of(spec)).expanduser()
        folder = source.parent if source.is_file() else locate(str(source), with_weights=True)
        check_supported(folder, weights_of(spec), cuda=False)
        return folder
