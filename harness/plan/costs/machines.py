"""What a model costs, and how much of it fits, on GPUs and on this CPU."""

import os
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from harness.models import PRESETS, checkpoint_of, config_of, recorded_quantization, weights_of
from harness.plan.costs.calibration import Correction, read_calibration
from harness.plan.costs.cpu_costs import BUSY_SHARE, Profile, cpu_costs, profile_of
from harness.plan.costs.fitted import Constants, fitted
from harness.plan.costs.gpu_costs import GpuModel, gpu_costs
from harness.plan.costs.gpus import GPUS
from harness.plan.costs.steady import Shape, average_step_ms
from splitserve.config.layout import Layout, Pool
from splitserve.config.model_config import ModelConfig, UnsupportedModel
from splitserve.config.spec import Spec
from splitserve.config.worker_shape import WorkerShape
from splitserve.engine.load import check_supported, kv_bytes_per_token
from splitserve.errors import BadInput
from splitserve.hub import locate
from splitserve.policy.step_costs import StepCosts

_CPU_KV_BYTES = 2**30
_MOST_CPU_KV_TOKENS = 2**17


class Machine(Protocol):
    config: ModelConfig
    correction: Correction
    block_size: int
    most_batch_size: int  # these two are of one attention-dp rank
    most_num_tokens: int
    error: float  # the planner's own: layouts that are closer than this are too close to call
    # Applied to any step costs, these give the fast and the slow edge of the out-of-sample error.
    edges: tuple[Correction, Correction]

    def worker_shapes(self) -> list[WorkerShape]:
        """Those that the model allows and that are worth searching, the smallest first."""

    def tp_sizes(self) -> list[int]:
        """Those that are worth searching."""

    def costs(self, layout: Layout, pool: Pool, shape: Shape) -> StepCosts:
        """Raises BadInput for a worker shape that the model does not allow."""

    def kv_tokens(
        self, worker: WorkerShape, max_num_tokens: int, max_batch_size: int, shape: Shape
    ) -> float | None:
        """The KV tokens that would fill a worker's memory, over all its attention-dp ranks.

        0 if the weights do not fit, and None if the worker has no such fixed limit.
        """

    def free_tokens(self, tp: int, max_num_tokens: int, max_batch_size: int) -> float | None:
        """The KV tokens that would fill a worker's memory; None if it has no such fixed limit."""

    def limit_qps(self, shape: Shape) -> float:
        """What no schedule could exceed on one device."""

    def notes(self) -> list[str]: ...


def machine_for(spec: Spec) -> Machine:
    """Raises UnsupportedModel for a model that cannot be planned."""
    config = config_of(spec)
    if not spec.weights:
        recorded_quantization(spec)
    if not config.is_dense:
        raise UnsupportedModel(
            f"{spec.model} ({config.architecture}) is a mixture of experts, "
            "and only dense Llama-like models can be planned"
        )
    if not config.head_size:
        raise UnsupportedModel(f"{spec.model} has more attention heads than its hidden_size")
    machine = CpuMachine(spec, config) if spec.device == "cpu" else GpuMachine(spec, config)
    if calibration := read_calibration(spec):
        machine.correction = calibration.correction
    return machine


def usual_cpu_tokens(config: ModelConfig) -> int:
    return min(_CPU_KV_BYTES // kv_bytes_per_token(config, cuda=False), _MOST_CPU_KV_TOKENS)


class GpuMachine:
    block_size = 32
    most_batch_size = 4096
    most_num_tokens = 16384
    error = 0.05
    edges = (Correction.of(0.92), Correction.of(1.08))

    def __init__(self, spec: Spec, config: ModelConfig, constants: Constants | None = None) -> None:
        self.config, self.correction = config, Correction()
        self.gpu, weights = GPUS[spec.device], weights_of(spec)
        if weights not in self.gpu.tflops:
            raise BadInput(
                f"{spec.device} cannot compute with {weights} weights: "
                f"use --weights {' or '.join(self.gpu.tflops)}"
            )
        if spec.link and self.gpu.link_gb_per_s(spec.link) is None:
            raise BadInput(f"{spec.device} has no NVLink: use --link pcie or network")
        self.model = GpuModel.of(config, spec.device, weights)
        self._link = spec.link
        self._constants = constants or fitted().constants[self.gpu.family]

    def worker_shapes(self) -> list[WorkerShape]:
        return [WorkerShape(self.model.device, tp) for tp in self.tp_sizes()]

    def kv_tokens(
        self, worker: WorkerShape, max_num_tokens: int, max_batch_size: int, shape: Shape
    ) -> float | None:
        return self.free_tokens(worker.tp, max_num_tokens, max_batch_size)

    def tp_sizes(self) -> list[int]:
        return [tp for tp in (1, 2, 4, 8, 16) if tp <= self.gpu.domain and self._divides(tp)]

    def costs(self, layout: Layout, pool: Pool, shape: Shape) -> StepCosts:
        tp = pool.tp
        if not self._divides(tp):
            raise BadInput(
                f"layout {layout}: tp{tp} does not divide the model's "
                f"{self.config.num_attention_heads} attention heads and "
                f"{self.config.num_kv_heads} KV heads; use tp "
                f"{' or '.join(map(str, self.tp_sizes()))}"
            )
        if tp > self.gpu.domain:
            raise BadInput(
                f"layout {layout}: a worker must lie within one machine, and that has at most "
                f"{self.gpu.domain} x {self.model.device}"
            )
        rate = self.gpu.link_gb_per_s(self._link or self.gpu.usual_link(layout.num_devices))
        assert rate is not None
        # A hand-off uses as many links as the smaller of its two workers has GPUs.
        rate *= min(each.tp for each in layout.pools) / tp
        return self.correction.apply(gpu_costs(self.model, tp, self._constants, rate))

    def free_tokens(self, tp: int, max_num_tokens: int, max_batch_size: int) -> float | None:
        free_bytes = self.model.free_bytes(tp, max_num_tokens, max_batch_size)
        return max(free_bytes, 0) / self.model.kv_bytes_per_token(tp)

    def limit_qps(self, shape: Shape) -> float:
        return self.model.limit_qps(shape)

    def notes(self) -> list[str]:
        if any(best.device == self.model.device for best in fitted().published):
            return []
        return [
            f"No published result for {self.model.device} was fitted: it has its own kernel "
            "tables, and its family's constants."
        ]

    def _divides(self, tp: int) -> bool:
        heads = self.model.heads
        return heads.num_query % tp == 0 and (heads.num_kv % tp == 0 or tp % heads.num_kv == 0)


class CpuMachine:
    block_size = 16
    most_batch_size = 128
    most_num_tokens = 512
    error = 0.10
    edges = (Correction.of(0.85), Correction.of(1.25))

    def __init__(self, spec: Spec, config: ModelConfig) -> None:
        self.config, self.correction = config, Correction()
        self._spec = spec
        self._num_cores = len(os.sched_getaffinity(0))
        self._profiles: dict[int, Profile] = {}

    def worker_shapes(self) -> list[WorkerShape]:
        return [WorkerShape("cpu", tp) for tp in self.tp_sizes()]

    def kv_tokens(
        self, worker: WorkerShape, max_num_tokens: int, max_batch_size: int, shape: Shape
    ) -> float | None:
        return None

    def tp_sizes(self) -> list[int]:
        return [tp for tp in (1, 2, 4, 8) if tp <= self._num_cores]

    def costs(self, layout: Layout, pool: Pool, shape: Shape) -> StepCosts:
        kernels = self._profile(min(pool.tp, self._num_cores)).costs
        interval = self._spec.stream_interval or 1
        costs = cpu_costs(kernels, layout, pool, shape, interval, self._num_cores)
        costs = self.correction.apply(costs)
        crowding = layout.num_devices / (self._spec.devices or self._num_cores)
        if crowding > 1:  # oversubscribed workers take turns
            return Correction.of(crowding).apply(costs)
        return costs

    def free_tokens(self, tp: int, max_num_tokens: int, max_batch_size: int) -> float | None:
        return None

    def limit_qps(self, shape: Shape) -> float:
        """Every token at the best rate that the kernels were profiled at."""
        many = np.array([1e6])
        costs = self.correction.apply(self._profile(1).costs)
        return float(1000 * many[0] / average_step_ms(costs, shape, many, many)[0])

    def notes(self) -> list[str]:
        if all(profile.others_share <= BUSY_SHARE for profile in self._profiles.values()):
            return []
        return [
            "This CPU was busy while the engine was profiled, so the plan may be too slow. "
            "The profile is taken again after ten minutes."
        ]

    def _profile(self, tp: int) -> Profile:
        if tp not in self._profiles:
            self._profiles[tp] = profile_of(self._folder, weights_of(self._spec), tp)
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
