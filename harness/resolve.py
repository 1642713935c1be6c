"""From what a user asked for to a deployment with every choice made."""

import contextlib
import os
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from deploy.backends import backend_of
from deploy.backends.backend import traits_of
from deploy.processes import check_front, part_of
from harness.gpus import check_devices, device_count, with_gpus
from harness.mlperf.rules import MAX_STREAMS, for_mlperf_run
from harness.models import PRESETS, bounds_of, checkpoint_of, config_of, weights_of
from harness.plan.api import groups_for, plan_layout
from harness.plan.from_spec.context_limit import with_context_limit
from harness.plan.from_spec.streaming import streaming_for
from harness.plan.pools import with_generating
from splitserve.byte_tokenizer import EOS_TOKEN_ID, write_byte_tokenizer
from splitserve.config.deployment import (
    Bounds,
    Deadlines,
    Deployment,
    Network,
    PlannedLoad,
    Trait,
    WorkerGroup,
)
from splitserve.config.layout import Layout, parse_layout
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import Spec
from splitserve.config.stock_settings import read_stock_settings, routes_hybrids
from splitserve.errors import BadInput
from splitserve.files import cache_dir, to_json, write_atomically
from splitserve.host import num_usable_cores
from splitserve.hub import HUB_ID, NO_TOKENIZER, locate
from splitserve.parsers import check_parsers

if TYPE_CHECKING:
    from harness.workload.workload import Workload

# A benchmark saturates the machine and never works around a worker, so only death counts there.
_PATIENT = Deadlines(silence_s=60, frozen_s=90, call_s=60, read_s=60, lease_s=120, vacancy_s=5)
_STAND_IN_KEYS = (
    *("vocab_size", "max_position_embeddings"),
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
)


def resolve(
    spec: Spec,
    layout: Layout,
    workload: "Workload | None" = None,
    *,
    groups: tuple[WorkerGroup, ...] | None = None,
    benchmark: bool = False,
    parts: Collection[str] | None = None,
) -> Deployment:
    """`groups` are planned settings; without them, untuned ones. This machine runs `parts`."""
    spec = with_gpus(spec, [layout])
    backend = backend_of(spec)
    check_runnable(spec, layout, parts)
    if benchmark and workload:
        spec = for_mlperf_run(spec, workload)
    groups = groups or groups_for(spec, layout, workload)
    groups = with_context_limit(spec, groups, workload if benchmark else None)
    groups, count, _ = streaming_for(spec, groups)
    spec = msgspec.structs.replace(
        spec, frontends=max(spec.frontends, count), routers=max(spec.routers, count)
    )
    if benchmark and (spec.concurrency or spec.scenario == "offline"):  # its client sets the pace
        groups = with_generating(groups, admission=PlannedLoad(concurrency=MAX_STREAMS))
    is_planned = all(group.costs for group in groups)
    if not backend.runs_model and not is_planned:
        raise BadInput(f"{spec.model} cannot be planned on {spec.device}, so it cannot be emulated")
    if spec.kv_fraction and backend.whole_memory_key and not is_planned:
        raise BadInput(
            f"--kv-fraction cannot be converted for {backend.title}, since the size of "
            f"{spec.model} is unknown: give --engine {backend.whole_memory_key}=N"
        )
    is_named = all(pool.device for pool in layout.pools)
    # Requests outwait the restart of the last decode worker.
    vacancy_s = max(Deadlines().vacancy_s, 2 * backend.usual_startup_s)
    deployment = Deployment(
        backend=backend.name,
        model=spec.served_model_name or spec.model,
        checkpoint=checkpoint_of(spec) if backend.runs_model else str(_stand_in(spec)),
        draft_model=_draft_model(spec) if backend.runs_model else None,
        weights=weights_of(spec),
        has_sliding_window=is_planned and has_sliding_window(spec),
        traits=_traits(spec),
        device=layout.decode.device if is_named and layout.decode.device else spec.device,
        num_devices=device_count(spec),
        replicas=spec.replicas,
        groups=groups,
        bounds=_bounds(spec, benchmark),
        tool_call_parser=spec.tool_call_parser,
        reasoning_parser=spec.reasoning_parser,
        router=spec.router,
        stock_mode=spec.stock_mode,
        stock_settings=read_stock_settings(spec),
        network=Network(**{name: getattr(spec, name) for name in Network.__struct_fields__}),
        max_queued=spec.max_queued or 1024,
        deadlines=_PATIENT if benchmark else Deadlines(vacancy_s=vacancy_s),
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
    _check_tokenizer(checkpoint, folder / "tokenizer.json")
    if needs_weights:
        folder = locate(checkpoint, with_weights=True)
        backend.check_weights(deployment, folder)
    return msgspec.structs.replace(deployment, checkpoint=str(folder))


def resolve_as_planned(
    spec: Spec, layout: Layout, workload: "Workload | None", parts: Collection[str] | None = None
) -> tuple[Deployment, list[str]]:
    """The deployment with the settings that `plan` gives the layout, and what to tell the user."""
    check_runnable(spec, layout, parts)
    planned = plan_layout(spec, layout, workload)
    notes = [*planned.notes, *streaming_for(spec, planned.groups).notes]
    if planned.row and not planned.row.valid and _bounds(spec, benchmark=False):
        notes.append(
            f"{layout} is predicted to meet the bounds at no rate: {planned.row.limited_by}"
        )
    return resolve(spec, layout, groups=planned.groups, parts=parts), notes


def replan(
    spec: Spec,
    running: Deployment,
    layout_text: str,
    workload: "Workload | None" = None,
    tell: Callable[[str], None] = lambda note: None,
) -> Deployment:
    """The running deployment in another layout, with the settings that `plan` gives that one."""
    layout = parse_layout(layout_text)
    spec = msgspec.structs.replace(spec, devices=running.num_devices, layouts=(str(layout),))
    if any(pool.device for pool in layout.pools):  # other GPUs would choose another precision
        spec = msgspec.structs.replace(spec, weights=running.weights)
    target, notes = resolve_as_planned(spec, layout, workload)
    if target.max_seq_len < running.max_seq_len:
        # Clients have been told this limit, and requests of that length may be under way.
        longer = msgspec.structs.replace(spec, max_seq_len=running.max_seq_len)
        try:
            target, notes = resolve_as_planned(longer, layout, workload)
        except BadInput as error:
            raise BadInput(
                f"{layout} could not hold the {running.max_seq_len} tokens now allowed: {error}. "
                f"To change to it, serve with --max-seq-len {target.max_seq_len}"
            ) from error
        notes.append(f"the settings are planned with --max-seq-len {running.max_seq_len}, as now")
    for note in notes:
        tell(note)
    return msgspec.structs.replace(running, groups=target.groups)


def check_runnable(spec: Spec, layout: Layout, parts: Collection[str] | None = None) -> None:
    """Refuse what the engine cannot do, and a layout that the devices cannot hold."""
    spec = with_gpus(spec, [layout])
    backend = backend_of(spec)
    backend.check_spec(spec)
    check_parsers(spec)
    backend.check_layout(spec, layout)
    check_front(spec)
    if not backend.serves_unplanned_models:
        backend.check_model(spec, config_of(spec))
    with contextlib.suppress(UnsupportedModel):
        if refusal := backend.model_refusal(spec, config_of(spec), is_split=bool(layout.prefill)):
            raise BadInput(refusal)
    if spec.gpus:
        check_devices(spec, layout)
    here = [pool for pool in layout.pools if parts is None or part_of(pool) in parts]
    needed = spec.replicas * sum(pool.num_devices for pool in here)
    available = spec.replicas * device_count(spec)
    if backend.device_kind(spec.device) == "cpu":
        available = min(available, num_usable_cores())
    if needed > available and not spec.oversubscribe:
        copies = f"{spec.replicas} x " if spec.replicas > 1 else ""
        raise BadInput(
            f"layout {copies}{layout} needs {needed} devices and there are {available}: "
            "choose a smaller one, or pass --oversubscribe to let workers share them"
        )
    largest = max((pool.devices_per_worker for pool in here), default=1)
    if largest > available:
        raise BadInput(f"one worker of {layout} needs {largest} devices, and there are {available}")
    if layout.is_hybrid and not routes_hybrids(spec):
        raise BadInput(
            f"the hybrid layout {layout} needs our router: leave out --router dynamo, "
            "or give it --stock-mode kv-conditional"
        )


def _traits(spec: Spec) -> tuple[Trait, ...]:
    try:
        return traits_of(config_of(spec))
    except UnsupportedModel:
        return ()


def _draft_model(spec: Spec) -> str | None:
    """A folder's whole path, or a hub id, which the engine fetches."""
    if spec.draft_model is None:
        return None
    if (path := Path(spec.draft_model).expanduser()).is_absolute() or os.path.isdir(path):
        return str(path.resolve())
    if not HUB_ID.fullmatch(spec.draft_model):
        raise BadInput(f"--draft-model {spec.draft_model} is not a folder, nor a hub id")
    return spec.draft_model


def _check_tokenizer(checkpoint: str, path: Path) -> None:
    from tokenizers import Tokenizer

    if not path.is_file():
        raise BadInput(f"{checkpoint} {NO_TOKENIZER}")
    try:
        Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise BadInput(f"the tokenizer.json of {checkpoint} cannot be read: {error}") from error


def has_sliding_window(spec: Spec) -> bool:
    config = config_of(spec)
    return any(map(config.window, range(config.num_hidden_layers)))


def _bounds(spec: Spec, benchmark: bool) -> Bounds | None:
    """A server refuses requests in the name of its bounds, so it has none that nobody asked for."""
    if benchmark or (spec.scenario != "offline" and (spec.has_bounds or spec.model in PRESETS)):
        return bounds_of(spec)
    return None


def _stand_in(spec: Spec) -> Path:
    """A plain model of the same vocabulary and context, with a tokenizer and no weights."""
    config = config_of(spec)
    sizes = {key: getattr(config, key) for key in _STAND_IN_KEYS}
    plain = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    text = to_json(plain | sizes | {"bos_token_id": 1, "eos_token_id": EOS_TOKEN_ID})
    folder = cache_dir() / "emulated" / f"{zlib.crc32(text.encode()):08x}"
    if not (folder / "config.json").is_file():
        write_byte_tokenizer(folder, config.vocab_size)
        write_atomically(folder / "config.json", text)
    return folder
