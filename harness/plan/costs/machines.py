"""What a model costs, and how much of it fits, on GPUs and on this CPU."""

from typing import Protocol

from harness.models import config_of
from harness.plan.costs.architectures import check_architecture
from harness.plan.costs.calibration import Correction, read_calibration
from harness.plan.costs.cpu_machine import CpuMachine
from harness.plan.costs.cpu_machine import usual_cpu_tokens as usual_cpu_tokens
from harness.plan.costs.gpu_machine import GpuMachine, model_of
from harness.plan.costs.steady import Shape
from splitserve.config.engines import ENGINES
from splitserve.config.layout import Layout, Pool
from splitserve.config.model_config import ModelConfig
from splitserve.config.spec import Spec
from splitserve.config.worker_shape import WorkerShape
from splitserve.engine.load import check_embedded
from splitserve.policy.step_costs import StepCosts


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

    def costs(self, layout: Layout, pool: Pool, shape: Shape) -> StepCosts:
        """Raises BadInput for a worker shape that the model does not allow."""

    def kv_tokens(
        self,
        worker: WorkerShape,
        max_num_tokens: int,
        max_batch_size: int,
        shape: Shape,
        max_seq_len: int,
    ) -> float | None:
        """The KV tokens that would fill a worker's memory, over all its attention-dp ranks.

        0 if the weights do not fit, and None if the worker has no such fixed limit.
        """

    def request_tokens(
        self, worker: WorkerShape, max_num_tokens: int, shape: Shape, length: int
    ) -> float:
        """How many of those one request takes: its `length`, unless layers have windows."""

    def memory_shares(
        self, worker: WorkerShape, num_kv_tokens: int, shape: Shape
    ) -> tuple[float, float] | None:
        """The shares of a GPU's whole memory that the weights and a worker's KV tokens take."""

    def stream_interval(self, shape: Shape) -> int:
        """The tokens in a streamed chunk that `costs` assumes. The user's own wins."""

    def limit_qps(self, shape: Shape) -> float:
        """What no schedule could exceed on one device."""

    def notes(self) -> list[str]: ...


def machine_for(spec: Spec) -> Machine:
    """Raises UnsupportedModel for a model that cannot be planned."""
    config = config_of(spec)
    if ENGINES[spec.resolved_backend].is_embedded:
        check_embedded(spec, config)
    check_architecture(spec.model, config)
    machine = CpuMachine(spec, config) if spec.device == "cpu" else GpuMachine(spec, config)
    if calibration := read_calibration(spec):
        machine.correction = calibration.correction
    return machine


def weights_gb(spec: Spec) -> float:
    """One whole copy of the model. Raises UnsupportedModel for one that cannot be planned."""
    config = config_of(spec)
    check_architecture(spec.model, config)
    return model_of(spec, config).weight_bytes(WorkerShape(spec.device)) / 1e9
