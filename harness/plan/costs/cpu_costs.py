"""A CPU worker's step costs: a cached profile of the engine, and the serving around it."""

import contextlib
import hashlib
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import psutil
from msgspec import structs

from harness.plan.costs import cpu_profile
from harness.plan.costs.steady import MeanRequest, average_step_ms, smooth_interval
from splitserve import engine
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.spec import KvDtype, Weights
from splitserve.errors import BadInput, RunFailed
from splitserve.files import cache_dir, read_json, write_json
from splitserve.policy.step_costs import StepCosts

BUSY_SHARE = 0.2
_KEEP_S, _KEEP_BUSY_S = 30 * 86400, 600
_MOST_AT_ONCE = 4  # profiles, each on a core of its own


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    costs: StepCosts  # of the engine alone
    taken_at: float
    others_share: float  # of the machine's cores, used by other processes meanwhile


class _Overhead(NamedTuple):
    """CPU time outside the kernels, as the threads of a running deployment were seen to use it."""

    request_ms: float
    handoff_ms: float
    chunk_ms: float  # of a stream


# A worker always pays for its own loop and streams. The frontend, router and load generator take
# evenly from all cores when the layout leaves them none. Their part is a third more than their CPU
# time, by which the kernels were seen to slow when interrupted.
_OWN, _SHARED = _Overhead(0.7, 0.5, 0.02), _Overhead(7.5, 0.0, 0.18)
_STEP_MS = 0.3
_TRANSFER_BASE_MS = 4.0  # claiming the lease and releasing it
_MOST_STREAMING_SHARE = 0.02  # of the workers' time
_LONGEST_INTERVAL = 8


def profile_of(folder: Path, weights: Weights, kv_dtype: KvDtype | None, tp: int) -> Profile:
    """One taken on a busy machine is kept only for minutes, so that it is soon taken again."""
    path = cache_dir() / "profiles" / f"{_key(folder, weights, kv_dtype, tp)}.json"
    with contextlib.suppress(BadInput):
        found = read_json(path, Profile)
        keep_s = _KEEP_BUSY_S if found.others_share > BUSY_SHARE else _KEEP_S
        if 0 <= time.time() - found.taken_at < keep_s:
            return found
    cores = "one core" if tp == 1 else f"{tp} cores"
    kept = "the result is kept. A first run compiles the kernels too"
    print(f"Profiling a worker of {cores} on this CPU; {kept}.", file=sys.stderr)
    began, others_before_s = time.monotonic(), _others_s()
    costs = _mean(_profile_workers(folder, weights, kv_dtype, tp))
    # The kernel counts in ticks of 10 ms, so a very short profile cannot be judged.
    core_s = max(time.monotonic() - began, 1.0) * (os.cpu_count() or 1)
    others_share = max(0.0, (_others_s() - others_before_s) / core_s)
    found = Profile(costs=costs, taken_at=time.time(), others_share=others_share)
    with contextlib.suppress(BadInput):  # a read-only cache costs only time
        write_json(path, found)
    return found


def cpu_costs(
    kernels: StepCosts,
    layout: Layout,
    pool: Pool,
    request: MeanRequest,
    interval: int,
    num_cores: int,
) -> StepCosts:
    """`interval` is the tokens in a streamed chunk."""
    # Work beside a worker of several cores holds up only one of them.
    own = 1 / pool.tp
    shared = pool.count / layout.num_devices if layout.num_devices >= num_cores else 0.0
    request_ms, handoff_ms, chunk_ms = (
        own * ours + shared * theirs for ours, theirs in zip(_OWN, _SHARED, strict=True)
    )
    costs = structs.replace(
        kernels,
        dense_ms=tuple(ms + _STEP_MS for ms in kernels.dense_ms),
        decode_ms=kernels.decode_ms + chunk_ms / interval,
        request_ms=kernels.decode_ms + request_ms + bool(layout.prefill) * handoff_ms,
        transfer_base_ms=_TRANSFER_BASE_MS,
        host_token_ms=kernels.transfer_token_ms,  # both are one copy within this machine's memory
    )
    if pool.role is not Role.PREFILL:
        return costs
    # The answers stream past while it prefills, though no faster than a decode worker makes them.
    token_ms = kernels.dense_ms[-1] / kernels.token_counts[-1]
    num_streamed = min(request.decodes / request.prompt, token_ms / (token_ms + costs.decode_ms))
    stream_ms = num_streamed * shared * _SHARED.chunk_ms / interval
    return structs.replace(costs, prefill_token_ms=kernels.prefill_token_ms + stream_ms)


def cheap_stream_interval(kernels: StepCosts, request: MeanRequest) -> int:
    """The fewest tokens in a chunk for which relaying it costs little beside computing them.

    Chunks still come often enough, if every step is a full one.
    """
    many = np.array([1e6])
    token_ms = average_step_ms(kernels, request, many, many)[0] / many[0] / (request.decodes + 1)
    needed = (_OWN.chunk_ms + _SHARED.chunk_ms) / (_MOST_STREAMING_SHARE * token_ms)
    return min(math.ceil(needed), smooth_interval(kernels.dense_ms[-1]), _LONGEST_INTERVAL)


def _profile_workers(
    folder: Path, weights: Weights, kv_dtype: KvDtype | None, tp: int
) -> list[StepCosts]:
    """Several at once, because busy cores share caches, memory and often one physical core."""
    cores = sorted(os.sched_getaffinity(0))
    worker_bytes = 2 * sum(_file_sizes(folder)) + 2**30
    fitting = psutil.virtual_memory().available // worker_bytes
    count = max(1, min(len(cores) // tp, _MOST_AT_ONCE, fitting))
    with contextlib.ExitStack() as stack:
        children = []
        for index in range(count):
            own_cores = cores[index * tp :][:tp]
            job = msgspec.json.encode((str(folder), weights, kv_dtype, own_cores)).decode()
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", cpu_profile.__name__, job],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=0,  # Ctrl-C is ours to act on
            )
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        return [_answer(child) for child in children]


def _answer(child: subprocess.Popen[bytes]) -> StepCosts:
    out, err = child.communicate()
    if not child.returncode:
        return msgspec.json.decode(out, type=StepCosts)
    said = err.decode(errors="replace").strip().splitlines()
    if child.returncode == BadInput.exit_code:
        raise BadInput(said[-1])
    raise RunFailed(f"profiling the engine failed: {said[-1] if said else child.returncode}")


def _mean(profiles: list[StepCosts]) -> StepCosts:
    shortest = min(profiles, key=lambda each: len(each.token_counts))
    dense_ms = np.mean([each.dense_ms_at(shortest.token_counts) for each in profiles], axis=0)
    terms = {
        name: statistics.fmean(getattr(each, name) for each in profiles)
        for name in ("pair_ms", "context_token_ms", "decode_ms")
    }
    return structs.replace(shortest, dense_ms=tuple(dense_ms.tolist()), **terms)


def _others_s() -> float:
    """CPU time of the whole machine, less that of this process and its ended children."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system - sum(os.times()[:4]))


def _file_sizes(folder: Path) -> list[int]:
    return sorted(path.stat().st_size for path in folder.glob("*.safetensors") if path.is_file())


def _key(folder: Path, weights: Weights, kv_dtype: KvDtype | None, tp: int) -> str:
    """Speed depends on the model's shape and number format, the CPU, and the engine's code."""
    try:
        names = re.findall(
            r"(?:model name|flags|CPU part)\s*:.*", Path("/proc/cpuinfo").read_text()
        )
    except OSError:
        names = []
    num_cores = len(os.sched_getaffinity(0))
    facts = [weights, kv_dtype, tp, _file_sizes(folder), platform.machine(), names[:2], num_cores]
    digest = hashlib.sha256(msgspec.json.encode(facts))
    sources = sorted((Path(engine.__file__).parent / "cpu").rglob("*.py"))
    for path in (folder / "config.json", Path(cpu_profile.__file__), *sources):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]
