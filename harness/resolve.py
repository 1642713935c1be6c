"""From what a user asked for to a deployment with every choice made."""

import os
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from deploy.backends.trtllm import engine_config
from deploy.checkpoint import check_precision
from harness.models import PRESETS, bounds_of, checkpoint_of, config_of, weights_of
from harness.plan.api import device_count, groups_for
from splitserve.byte_tokenizer import EOS_TOKEN_ID, write_byte_tokenizer
from splitserve.config.deployment import Bounds, Deadlines, Deployment, Network, WorkerGroup
from splitserve.config.layout import Layout, Role, parse_layout
from splitserve.config.spec import Spec
from splitserve.engine.load import check_supported
from splitserve.errors import BadInput
from splitserve.files import cache_dir, to_json, write_atomically
from splitserve.hub import locate

if TYPE_CHECKING:
    from harness.workload.workload import Workload

# A benchmark saturates the machine and never works around a worker, so only death counts there.
_PATIENT = Deadlines(silence_s=60, frozen_s=90, call_s=60, read_s=60, lease_s=120, vacancy_s=5)


def resolve(
    spec: Spec,
    layout: Layout,
    workload: "Workload | None" = None,
    *,
    groups: tuple[WorkerGroup, ...] | None = None,
    benchmark: bool = False,
    parts: Collection[str] | None = None,
) -> Deployment:
    """`groups` are planned settings to use as they are. `parts` are what this machine runs."""
    _check_layout(spec, layout, parts)
    _check_backend(spec)
    if spec.resolved_backend == "embedded":
        _check_architecture(spec)
    groups = groups or groups_for(spec, layout, workload)
    is_emulated = spec.resolved_backend == "emulated"
    if is_emulated and not all(group.costs for group in groups):
        raise BadInput(f"{spec.model} cannot be planned on {spec.device}, so it cannot be emulated")
    deployment = Deployment(
        backend=spec.resolved_backend,
        model=spec.model,
        checkpoint=str(_stand_in(spec)) if is_emulated else checkpoint_of(spec),
        weights=weights_of(spec),
        device=spec.device,
        num_devices=device_count(spec),
        groups=groups,
        bounds=_bounds(spec, benchmark),
        router=spec.router,
        stock_mode=spec.stock_mode,
        network=Network(**{name: getattr(spec, name) for name in Network.__struct_fields__}),
        max_queued=spec.max_queued or 1024,
        deadlines=_PATIENT if benchmark else Deadlines(),
        worker_python=spec.worker_python,
        benchmark=benchmark,
    )
    if deployment.backend == "trtllm":
        for group in groups:
            engine_config(deployment, group)  # refuses keys that contradict the plan
    return deployment


def localize(deployment: Deployment, *, with_weights: bool = True) -> Deployment:
    """Fetch the checkpoint, after checking what can be checked without its weights."""
    folder = locate(deployment.checkpoint, with_weights=False)
    if with_weights and deployment.backend != "emulated":
        if deployment.backend == "trtllm":
            check_precision(deployment.checkpoint, folder, deployment.weights)
        folder = locate(deployment.checkpoint, with_weights=True)
        if deployment.backend == "embedded":
            check_supported(folder, deployment.weights, cuda=deployment.device != "cpu")
    if not (folder / "tokenizer.json").is_file():
        raise BadInput(f"{deployment.checkpoint} has no tokenizer.json, which the frontend needs")
    return msgspec.structs.replace(deployment, checkpoint=str(folder))


def replan(spec: Spec, running: Deployment, layout_text: str) -> Deployment:
    """The running deployment in another layout. Workers that can stay keep their settings."""
    layout = parse_layout(layout_text)
    spec = msgspec.structs.replace(
        spec,
        devices=running.num_devices,
        max_seq_len=running.max_seq_len,
        block_size=running.groups[-1].engine.block_size,
    )
    kept = {(group.pool.role, group.pool.tp): group for group in running.groups}
    groups = tuple(
        msgspec.structs.replace(kept.get((new.pool.role, new.pool.tp), new), pool=new.pool)
        for new in resolve(spec, layout).groups
    )
    target = msgspec.structs.replace(running, groups=groups)
    if target.max_seq_len != running.max_seq_len:
        raise BadInput(f"{layout} could not hold the {running.max_seq_len} tokens now allowed")
    return target


def _check_layout(spec: Spec, layout: Layout, parts: Collection[str] | None) -> None:
    here = [
        pool
        for pool in layout.pools
        if parts is None or ("prefill" if pool.role is Role.PREFILL else "decode") in parts
    ]
    needed, available = sum(pool.num_devices for pool in here), device_count(spec)
    is_embedded = spec.resolved_backend == "embedded"
    if is_embedded and spec.device == "cpu":
        available = min(available, len(os.sched_getaffinity(0)))
    if needed > available and not spec.oversubscribe:
        raise BadInput(
            f"layout {layout} needs {needed} devices and there are {available}: "
            "choose a smaller one, or pass --oversubscribe to let workers share them"
        )
    largest = max((pool.tp for pool in here), default=1)
    if largest > available:
        raise BadInput(f"one worker of {layout} needs {largest} devices, and there are {available}")
    if is_embedded and spec.device != "cpu" and largest > 1:
        raise BadInput(f"layout {layout}: on GPUs, only --backend trtllm has tensor parallelism")
    if layout.is_hybrid and spec.router == "dynamo":
        raise BadInput(f"the hybrid layout {layout} needs our router: leave out --router dynamo")


def _check_backend(spec: Spec) -> None:
    tables = (spec, spec.prefill, spec.decode)
    if spec.resolved_backend == "trtllm":
        if spec.device == "cpu":
            raise BadInput("--backend trtllm needs GPUs: name them with --device")
        if any(table.kv_blocks for table in tables):
            raise BadInput("TensorRT-LLM sizes its own KV pool: use --kv-fraction, not --kv-blocks")
    elif spec.resolved_backend == "embedded" and any(table.engine for table in tables):
        raise BadInput("engine keys are TensorRT-LLM's, and the backend here is embedded")


def _check_architecture(spec: Spec) -> None:
    from splitserve.engine.checkpoint import check_architecture

    check_architecture(config_of(spec))


def _bounds(spec: Spec, benchmark: bool) -> Bounds | None:
    """A server refuses requests in the name of its bounds, so it has none that nobody asked for."""
    is_given = spec.ttft_ms or spec.tpot_ms or spec.scenario == "interactive"
    if benchmark or (spec.scenario != "offline" and (is_given or spec.model in PRESETS)):
        return bounds_of(spec)
    return None


def _stand_in(spec: Spec) -> Path:
    """A folder with the model's shape and a tokenizer of the same size, but no weights."""
    config = config_of(spec)
    known = {key: value for key, value in msgspec.to_builtins(config).items() if value is not None}
    text = to_json(known | {"bos_token_id": 1, "eos_token_id": EOS_TOKEN_ID})
    folder = cache_dir() / "emulated" / f"{zlib.crc32(text.encode()):08x}"
    if not (folder / "config.json").is_file():
        write_byte_tokenizer(folder, config.vocab_size)
        write_atomically(folder / "config.json", text)
    return folder
