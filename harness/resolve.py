"""From what a user asked for to a deployment with every choice made."""

import os
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from deploy.backends import backend_of
from deploy.processes import part_of
from harness.models import PRESETS, bounds_of, checkpoint_of, config_of, weights_of
from harness.plan.api import device_count, groups_for
from splitserve.byte_tokenizer import EOS_TOKEN_ID, write_byte_tokenizer
from splitserve.config.deployment import Bounds, Deadlines, Deployment, Network, WorkerGroup
from splitserve.config.layout import Layout, parse_layout
from splitserve.config.spec import Spec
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
    backend = backend_of(spec)
    check_runnable(spec, layout, parts)
    groups = groups or groups_for(spec, layout, workload)
    if not backend.runs_model and not all(group.costs for group in groups):
        raise BadInput(f"{spec.model} cannot be planned on {spec.device}, so it cannot be emulated")
    deployment = Deployment(
        backend=backend.name,
        model=spec.served_model_name or spec.model,
        checkpoint=checkpoint_of(spec) if backend.runs_model else str(_stand_in(spec)),
        weights=weights_of(spec),
        device=spec.device,
        num_devices=device_count(spec),
        replicas=spec.replicas,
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
    for group in groups:  # refuse now the engine keys that contradict the plan
        backend.arguments(deployment, group, "", None)
        backend.config_files(deployment, group)
    return deployment


def localize(deployment: Deployment, *, with_weights: bool = True) -> Deployment:
    """Fetch the checkpoint, after checking what can be checked without its weights."""
    backend, checkpoint = backend_of(deployment), deployment.checkpoint
    folder = locate(checkpoint, with_weights=False)
    needs_weights = with_weights and backend.runs_model
    if needs_weights:
        backend.check_config(deployment, folder)
    if not (folder / "tokenizer.json").is_file():
        raise BadInput(f"{checkpoint} has no tokenizer.json, which the frontend needs")
    if needs_weights:
        folder = locate(checkpoint, with_weights=True)
        backend.check_weights(deployment, folder)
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


def check_runnable(spec: Spec, layout: Layout, parts: Collection[str] | None = None) -> None:
    """Refuse what the engine cannot do, and a layout that the devices cannot hold."""
    backend = backend_of(spec)
    backend.check_spec(spec)
    backend.check_layout(spec, layout)
    if not backend.serves_unplanned_models:
        backend.check_model(spec, config_of(spec))
    here = [pool for pool in layout.pools if parts is None or part_of(pool) in parts]
    needed = spec.replicas * sum(pool.num_devices for pool in here)
    available = spec.replicas * device_count(spec)
    if backend.device_kind(spec.device) == "cpu":
        available = min(available, len(os.sched_getaffinity(0)))
    if needed > available and not spec.oversubscribe:
        copies = f"{spec.replicas} x " if spec.replicas > 1 else ""
        raise BadInput(
            f"layout {copies}{layout} needs {needed} devices and there are {available}: "
            "choose a smaller one, or pass --oversubscribe to let workers share them"
        )
    largest = max((pool.devices_per_worker for pool in here), default=1)
    if largest > available:
        raise BadInput(f"one worker of {layout} needs {largest} devices, and there are {available}")
    if layout.is_hybrid and spec.router == "dynamo":
        raise BadInput(f"the hybrid layout {layout} needs our router: leave out --router dynamo")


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
