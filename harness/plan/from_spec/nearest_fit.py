"""When the model does not fit: the smallest worker, and the nearest machines, that hold it."""

from collections.abc import Iterator

from msgspec import structs

from harness.models import weights_of
from harness.plan.costs.gpus import GPUS
from harness.plan.from_spec.questions import question_of
from harness.plan.settings.chooser import EngineSettingsChooser
from harness.workload.workload import Workload
from splitserve.config.layout import Layout, Role
from splitserve.config.quantization import WEIGHT_BYTES
from splitserve.config.spec import Spec
from splitserve.errors import BadInput


def smallest_layout(spec: Spec, workload: Workload | None) -> Layout | None:
    """One worker that holds the weights and the longest request, and that the engine can run."""
    try:
        question = question_of(spec, workload)
        fitting = EngineSettingsChooser(question).fitting_shapes
    except BadInput:
        return None
    layouts = (Layout(None, question.pool(Role.AGGREGATED, 1, worker)) for worker in fitting)
    return next(filter(question.can_run, layouts), None)


def smallest_worker_words(spec: Spec, workload: Workload | None) -> str:
    layout = smallest_layout(spec, workload)
    if layout is None:
        return f"no worker of {' or '.join(spec.kinds)} GPUs holds it"
    worker = f"{layout.num_devices} x {layout.decode.device or spec.device}"
    return f"the smallest worker that holds it is {worker}, as in {layout}"


def roomier_machines(spec: Spec, workload: Workload, num_devices: int) -> list[str]:
    options = list(_roomier(spec, workload, num_devices))
    if not options:
        return ["It fits no worker: use a smaller model or shorter requests."]
    return [f"The nearest that fits: {'; or '.join(options)}."]


def _roomier(spec: Spec, workload: Workload, num_devices: int) -> Iterator[str]:
    most = num_devices
    if smallest := smallest_layout(spec, workload):
        size = smallest.num_devices
        devices = f"--devices {size} " * (size > num_devices)
        pool = structs.replace(smallest.decode, count=max(1, num_devices // size))
        yield f"{devices}--layout {pool}"
        most = max(min(size - 1, num_devices), 1)

    def fits(changed: Spec) -> bool:
        found = smallest_layout(changed, workload)
        return found is not None and found.num_devices <= most

    for narrower in reversed(GPUS[spec.device].tflops):
        is_narrower = WEIGHT_BYTES[narrower] < WEIGHT_BYTES[weights_of(spec)]
        if is_narrower and fits(structs.replace(spec, weights=narrower)):
            yield f"--weights {narrower}"
            break
    for device in sorted(GPUS, key=lambda name: GPUS[name].memory_gb):
        is_larger = GPUS[device].memory_gb > GPUS[spec.device].memory_gb
        if is_larger and fits(structs.replace(spec, device=device, calibration=None)):
            yield f"--device {device}"
            break
