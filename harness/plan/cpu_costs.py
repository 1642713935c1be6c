"""A CPU worker's step costs: a cached profile of the engine, and the serving around it."""

import contextlib
import hashlib
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import msgspec
from msgspec import structs

from harness.plan import cpu_profile
from harness.plan.cpu_profile import Profile
from splitserve import engine
from splitserve.costs import StepCosts
from splitserve.errors import BadInput, RunFailed
from splitserve.files import cache_dir, read_json, write_json
from splitserve.spec import Weights

BUSY_SHARE = 0.2
_KEEP_S, _KEEP_BUSY_S = 30 * 86400, 600

# CPU time outside the kernels. A worker always pays for its own loop and streams. It also pays
# for the frontend, router and load generator when the layout leaves them no core.
_STEP_MS = 0.4
_WORKER_CHUNK_MS, _SHARED_CHUNK_MS = 0.1, 0.3
_WORKER_REQUEST_MS, _SHARED_REQUEST_MS = 1.0, 3.0
_HANDOFF_MS = 4.0  # claiming the lease and releasing it


def profile_of(folder: Path, weights: Weights, tp: int) -> Profile:
    """One taken on a busy machine is kept only for minutes, so that it is soon taken again."""
    path = cache_dir() / "profiles" / f"{_key(folder, weights, tp)}.json"
    with contextlib.suppress(BadInput):
        found = read_json(path, Profile)
        keep_s = _KEEP_BUSY_S if found.others_share > BUSY_SHARE else _KEEP_S
        if 0 <= time.time() - found.taken_at < keep_s:
            return found
    cores = "one core" if tp == 1 else f"{tp} cores"
    print(f"Profiling the engine on {cores} of this CPU; the result is kept.", file=sys.stderr)
    job = msgspec.json.encode((str(folder), weights, tp)).decode()
    child = subprocess.run(
        [sys.executable, "-P", "-m", cpu_profile.__name__, job],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        process_group=0,  # Ctrl-C is ours to act on
    )
    if child.returncode:
        said = child.stderr.decode(errors="replace").strip().splitlines()
        if child.returncode == BadInput.exit_code:
            raise BadInput(said[-1])
        raise RunFailed(f"profiling the engine failed: {said[-1] if said else child.returncode}")
    found = msgspec.json.decode(child.stdout, type=Profile)
    with contextlib.suppress(BadInput):  # a read-only cache costs only time
        write_json(path, found)
    return found


def cpu_costs(kernels: StepCosts, tp: int, stream_interval: int, shares_cores: bool) -> StepCosts:
    """Work beside a worker of several cores holds up only one of them."""
    chunk_ms = (_WORKER_CHUNK_MS + shares_cores * _SHARED_CHUNK_MS) / tp
    request_ms = (_WORKER_REQUEST_MS + shares_cores * _SHARED_REQUEST_MS) / tp
    return structs.replace(
        kernels,
        dense_ms=tuple(ms + _STEP_MS for ms in kernels.dense_ms),
        decode_ms=kernels.decode_ms + chunk_ms / stream_interval,
        request_ms=request_ms + kernels.decode_ms,
        transfer_base_ms=_HANDOFF_MS,
    )


def _key(folder: Path, weights: Weights, tp: int) -> str:
    """Speed depends on the model's shape and number format, the CPU, and the engine's code."""
    try:
        names = re.findall(
            r"(?:model name|flags|CPU part)\s*:.*", Path("/proc/cpuinfo").read_text()
        )
    except OSError:
        names = []
    sizes = sorted(path.stat().st_size for path in folder.glob("*.safetensors") if path.is_file())
    facts = [weights, tp, sizes, platform.machine(), names[:2], os.cpu_count()]
    digest = hashlib.sha256(msgspec.json.encode(facts))
    sources = sorted((Path(engine.__file__).parent / "cpu").rglob("*.py"))
    for path in (folder / "config.json", Path(cpu_profile.__file__), *sources):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]
