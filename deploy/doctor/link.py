"""Times the link that carries the KV, with two probe processes in the place of workers."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

import msgspec

from deploy.backends.backend import GPU_DEFAULTS
from deploy.doctor.findings import Check, LinkRate, State
from deploy.doctor.sharing import SHARING_REMEDY
from deploy.topology import distance, read_links, visible_gpus
from splitserve.errors import RunFailed

# Shared memory and CUDA IPC reach half of a plain copy or more, and TCP about a tenth at best.
_SLOW_SHARE = 0.15
_TIMEOUT_S = 90  # long enough for two cold imports of torch
_REMEDIES = {
    "host": "Unset UCX_TLS, and let processes read one another's memory (kernel.yama.ptrace_scope "
    "0; in Docker, `--cap-add SYS_PTRACE`). UCX_PROTO_INFO=y shows the path taken.",
    "gpu": "Leave UCX_CUDA_IPC_ENABLE_GET_ZCOPY on and UCX_TLS unset, and give containers "
    "`--ipc host`. If reads hang, turn off PCIe ACS and the IOMMU. UCX_PROTO_INFO=y shows the "
    "path taken.",
    "virtual": f"The KV lies in CUDA's virtual memory, which needs UCX 1.22. {SHARING_REMEDY}",
}


def check_link(
    *, on_gpus: bool, python: str | None = None, is_virtual: bool = False
) -> tuple[Check, LinkRate | None]:
    """With the `python` of NVIDIA's workers, it is their torch, NIXL and UCX that are timed."""
    wanted = "gpu" if on_gpus else "host"
    memory = "virtual" if on_gpus and is_virtual else wanted
    try:
        rate = time_link(_farthest_gpus() if on_gpus else None, python or sys.executable, memory)
    except RunFailed as error:
        # NVIDIA's workers call NIXL in a way of their own, which may work where the probe's fails.
        state: State = "warning" if python else "fault"
        return Check("kv link", state, f"a NIXL read failed: {error}", _REMEDIES[memory]), None
    detail = (
        f"NIXL read {'virtual ' * rate.is_virtual}{rate.memory} memory "
        f"at {rate.nixl_gb_per_s:.1f} GB/s, and a plain copy at {rate.copy_gb_per_s:.1f} (measured)"
    )
    if rate.memory != wanted:
        remedy = (
            "To time the GPUs' link, name a Python that has a CUDA build of torch with "
            "--worker-python, or install one beside splitserve."
        )
        return Check("kv link", "warning", f"torch cannot use the GPUs, so {detail}", remedy), rate
    if rate.over_tcp:
        detail = f"it has fallen back to TCP: {detail}"
    elif rate.nixl_gb_per_s < _SLOW_SHARE * rate.copy_gb_per_s:
        detail = f"it is slow: {detail}"
    else:
        return Check("kv link", "ok", detail), rate
    return Check("kv link", "warning", detail, _REMEDIES[memory]), rate


def time_link(gpus: tuple[str, str] | None, python: str, memory: str) -> LinkRate:
    """Read from one process into another: between two GPUs, or in host memory."""
    environment = GPU_DEFAULTS | {"PYTHONSAFEPATH": "1"} | {"UCX_NET_DEVICES": "lo"} | os.environ

    def start(side: str, visible: tuple[str, ...], log: IO[bytes]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [python, "-m", "deploy.doctor.probe", side, memory, folder],
            stdin=subprocess.PIPE,  # a probe ends when this closes, however we end
            stdout=log,
            stderr=log,
            env=environment | {"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(visible))},
        )

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        # Our two packages alone: their neighbours would shadow those of another environment.
        for package in ("splitserve", "deploy"):
            Path(folder, package).symlink_to(Path(__file__).parents[2] / package)
        inherited = filter(None, [environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join([folder, *inherited])
        # The owner sees one GPU, as a worker does. The reader needs both for the plain copy.
        with (
            start("own", gpus[1:] if gpus else (), log) as owner,
            start("read", gpus or (), log) as reader,
        ):
            try:
                _wait_for(reader, owner)
            finally:
                owner.kill()
                reader.kill()
        if reader.returncode == 0:
            with open(os.path.join(folder, "rate.json"), "rb") as file:
                return msgspec.json.decode(file.read(), type=LinkRate)
        log.seek(0)
        lines = log.read().decode(errors="replace").strip().splitlines()
        raise RunFailed(lines[-1] if lines else "a probe died without a word")


def _wait_for(reader: subprocess.Popen[bytes], owner: subprocess.Popen[bytes]) -> None:
    for _ in range(_TIMEOUT_S * 10):
        try:
            reader.wait(0.1)
            return
        except subprocess.TimeoutExpired:
            if owner.poll() is not None:
                return
    raise RunFailed(f"it did not end in {_TIMEOUT_S} s")


def _farthest_gpus() -> tuple[str, str]:
    """Any prefill worker may hand off to any decode worker, so the worst link matters."""
    gpus, links = visible_gpus(), read_links()
    return max(links, key=lambda pair: distance(links[pair]), default=(gpus[0], gpus[-1]))
