"""The one GPU that the sweep runs on, and what the planner takes it for."""

import os
import subprocess
import sys

import msgspec

from benchmarks.gpu_check.planner import DEVICES
from deploy.backends.backend import GPU_DEFAULTS
from deploy.doctor.software import check_compiler
from deploy.topology import is_of_kind, visible_gpus
from harness.plan.costs.gpus import GPUS
from harness.plan.costs.tables.files import Source, rows_of
from splitserve.config.spec import Device
from splitserve.errors import BadInput

_FIRST_SM_WITH_BF16 = 80
# In a child, since a CUDA context in this process would keep memory from the workers.
_PROBE = """
import json, torch
major, minor = torch.cuda.get_device_capability()
name, (free, _) = torch.cuda.get_device_name(), torch.cuda.mem_get_info()
print(json.dumps({"name": name, "sm": 10 * major + minor, "free_bytes": free}))
"""


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    sm: int
    free_bytes: int

    @property
    def is_in_catalogue(self) -> bool:
        return self.name in DEVICES

    @property
    def planned_as(self) -> Device:
        """Itself; else another board of its chip; else the GPU with the least bandwidth."""
        slowest = min(GPUS, key=lambda device: GPUS[device].memory_gb_per_s)
        alike = (device for device in GPUS if is_of_kind(self.name, device))
        return DEVICES.get(self.name) or next(alike, slowest)


def take_first_gpu() -> Gpu | None:
    """Hides the others from every child: a split would otherwise spread over two."""
    if not (visible := visible_gpus()):
        return None
    os.environ["CUDA_VISIBLE_DEVICES"] = visible[0]
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE],
        env=GPU_DEFAULTS | dict(os.environ),
        capture_output=True,
        text=True,
    )
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise BadInput(
            f"torch cannot use GPU {visible[0]} ({reason}): install its CUDA build, "
            "or set CUDA_VISIBLE_DEVICES= to run on the CPU"
        )
    gpu = msgspec.json.decode(probe.stdout.splitlines()[-1], type=Gpu)
    if gpu.sm < _FIRST_SM_WITH_BF16:
        raise BadInput(f"{gpu.name} has no bf16: the engine needs Ampere or later")
    if (compiler := check_compiler()).state == "fault":
        raise BadInput(f"{compiler.detail}. {compiler.remedy}")
    if not rows_of(Source(GPUS[gpu.planned_as].table, "trtllm"), "gemm"):
        raise BadInput(
            f"the pack has no kernel tables for {gpu.name}: "
            f"make it again with PACK_DEVICES={gpu.planned_as}"
        )
    return gpu
