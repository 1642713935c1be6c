"""The system description of a submission: what this machine can tell, and what the user says."""

import platform
import re
import shutil
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import psutil

from deploy.doctor.gpus import read_gpus
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

UNKNOWN = "not stated"
# MLCommons' checker wants these fields present, and lets them be empty.
_OPTIONAL = (
    "host_processor_frequency",
    "host_processor_caches",
    "host_processor_interconnect",
    "accelerator_frequency",
    "accelerator_interconnect_topology",
    "accelerator_on-chip_memories",
    "hw_notes",
    "sw_notes",
    "system_type_detail",
)
_ONLY_THE_OWNER_KNOWS = (
    "host_memory_configuration",
    "host_storage_type",
    "host_networking",
    "host_network_card_count",
    "host_networking_topology",
    "cooling",
)


def describe_system(
    spec: Spec, submitter: str, system: str, division: str, given: Mapping[str, str]
) -> dict[str, str]:
    description = {
        "submitter": submitter,
        "division": division,
        "status": "available",
        "system_type": "datacenter",
        "system_name": system,
        "number_of_nodes": "1",
        **_host(),
        **_accelerators(spec),
        **dict.fromkeys(_ONLY_THE_OWNER_KNOWS, UNKNOWN),
        **dict.fromkeys(_OPTIONAL, ""),
        "framework": f"splitserve {version('splitserve')}, {spec.resolved_backend} backend",
        "other_software_stack": ", ".join(
            f"{name} {version(name)}"
            for name in ("ai-dynamo-runtime", "nixl-cu12", "mlcommons-loadgen")
        ),
    }
    for key in given:
        if key not in description or key in ("submitter", "division"):
            known = ", ".join(sorted(description.keys() - {"submitter", "division"}))
            raise BadInput(f"--describe {key}: the fields that can be set are {known}")
    if given.get("status", "available") not in ("available", "preview", "rdi"):
        raise BadInput("--describe status must be available, preview or rdi")
    return description | dict(given)


def _host() -> dict[str, str]:
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.+)", info)
    sockets = len(set(re.findall(r"physical id\s*: (\d+)", info))) or 1
    try:
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        system = platform.system()
    return {
        "host_processor_model_name": name[1] if name else platform.machine(),
        "host_processors_per_node": str(sockets),
        "host_processor_core_count": str(max(1, (psutil.cpu_count(logical=False) or 1) // sockets)),
        "host_memory_capacity": f"{psutil.virtual_memory().total / 2**30:.0f} GB",
        "host_storage_capacity": f"{shutil.disk_usage('/').total / 1e9:.0f} GB",
        "operating_system": f"{system}, Linux {platform.release()}",
    }


def _accelerators(spec: Spec) -> dict[str, str]:
    names = ("model_name", "memory_capacity", "host_interconnect", "memory_configuration")
    fields = [f"accelerator_{name}" for name in (*names, "interconnect")]
    if spec.device == "cpu":
        return {"accelerators_per_node": "0", **dict.fromkeys(fields, "N/A")}
    found = dict.fromkeys(["accelerators_per_node", *fields], UNKNOWN)
    if gpus := read_gpus():
        found["accelerators_per_node"] = str(spec.devices or len(gpus))
        found["accelerator_model_name"] = gpus[0].name
        if gpus[0].memory_mib:
            found["accelerator_memory_capacity"] = f"{gpus[0].memory_mib / 1024:.0f} GB"
    return found | ({"accelerator_interconnect": spec.link} if spec.link else {})
