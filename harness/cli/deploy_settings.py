"""What `splitserve deploy` writes: the layout, its settings and rate, and its checkpoint."""

import os
from pathlib import Path

from msgspec import structs

from deploy.backends import backend_of
from deploy.targets.options import Footprint
from harness.cli import flags
from harness.models import PRESETS, config_of, weights_of
from harness.plan.api import PlannedLayout, plan_layout
from harness.plan.costs.gpus import GPUS
from harness.plan.from_spec.machines import weights_gb
from harness.resolve import check_runnable
from harness.results import LayoutResult, Results, read_sizing
from splitserve.config.deployment import Deployment
from splitserve.config.layout import Layout, parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.hub import HUB_ID, NO_TOKENIZER

# Stored settings and rates hold only while these keys are as they were.
_PLANNED_KEYS = ({*flags.PLAN_KEYS, "gpus", "engine", "prefill", "decode"}) - {
    "checkpoint",
    "draft_model",
    "layouts",
    "stream_interval",
}
_UNKNOWN_CPU_WORKER_GB = 32.0


def chosen_layout(spec: Spec, results: Results | None) -> Layout:
    if len(spec.layouts) > 1:
        raise BadInput(f"choose one of {', '.join(spec.layouts)} with --layout")
    if spec.layouts:
        return parse_layout(spec.layouts[0])
    if results is None:
        raise BadInput("give a layout with --layout, or a plan, sweep or size with --from")
    if results.best is None:
        raise BadInput("no layout there met the bounds: to deploy one anyway, give --layout")
    return parse_layout(results.best)


def settings_for(
    spec: Spec, layout: Layout, results: Results | None, *, crosses_pods: bool
) -> PlannedLayout:
    """Those that `results` hold, if they still apply; else those that `plan` gives."""
    check_runnable(spec, layout)
    if results is None:
        return plan_layout(spec, layout)
    changed = [key for key in _PLANNED_KEYS if getattr(spec, key) != getattr(results.spec, key)]
    if spec.checkpoint != results.spec.checkpoint and not changed:
        changed = ["weights"] if weights_of(spec) != weights_of(results.spec) else []
    stored = [row for row in results.layouts if row.layout == str(layout) and row.groups]
    if changed:
        why = f"{', '.join(sorted(changed))} changed, so the settings are planned afresh"
    elif not stored:
        why = f"--from has no settings for {layout}, so they are planned afresh"
    elif crosses_pods and stored[0].basis == "measured":
        why = f"the sweep ran {layout} on one machine's links, so it is planned afresh"
    elif stored[0].basis == "predicted" and stored[0].tuned is False:
        why = f"--from has only untuned settings for {layout}, so they are planned afresh"
    else:
        return PlannedLayout(stored[0].groups, stored[0])
    planned = plan_layout(spec, layout)
    return PlannedLayout(planned.groups, planned.row, (why, *planned.notes))


def check_fleet(source: Path, results: Results, spec: Spec, row: LayoutResult | None) -> None:
    """Refuse the replicas that `size` counted, if they are too few with the figures of `row`."""
    if row in results.layouts or (sizing := read_sizing(source)) is None:
        return
    low_qps = 0.0
    if row and row.valid and row.tokens_per_s_low:
        low_qps = row.qps * row.tokens_per_s_low / row.tokens_per_s
    if (served := low_qps * (spec.replicas - sizing.spare)) < sizing.qps:
        link = f" with --link {spec.link}" if spec.link != results.spec.link else ""
        raise BadInput(
            f"the fleet was sized for {sizing.qps:g} requests/s, and as it would be deployed it "
            f"is predicted to serve {served:.3g}: run `size` again{link} and with the same flags "
            "as here, or choose the count yourself with --replicas"
        )


def with_checkpoint(deployment: Deployment, notes: list[str]) -> Deployment:
    """A hub id stays, for the machine that runs it to download. A folder becomes absolute."""
    backend, checkpoint = backend_of(deployment), deployment.checkpoint
    path = Path(checkpoint).expanduser()
    if os.path.isfile(path) and path.name != "config.json":
        raise BadInput(f"{checkpoint} only describes the model: name its weights with --checkpoint")
    if os.path.exists(path):
        folder = (path.parent if path.is_file() else path).resolve()
        _check_folder(deployment, folder, notes)
        return structs.replace(deployment, checkpoint=str(folder))
    if path.is_absolute():
        notes.append(f"{path} is not a folder here; it must be one where this runs")
        return structs.replace(deployment, checkpoint=os.path.normpath(path))
    if not HUB_ID.fullmatch(checkpoint):
        raise BadInput(f"--checkpoint {checkpoint} is not a folder, nor a hub id (owner/name)")
    unquantised = checkpoint in {preset.hub_id for preset in PRESETS.values()}
    if backend.takes_precision_from_checkpoint and unquantised and deployment.weights != "bf16":
        notes.append(
            f"{checkpoint} holds 16-bit weights, but the settings are for {deployment.weights}: "
            "this will not start until you write it again with a quantised --checkpoint "
            "(docs/deploying.md says how to get one)"
        )
    return deployment


def footprint_of(spec: Spec, deployment: Deployment) -> Footprint:
    memory_gb = {
        kind: _UNKNOWN_CPU_WORKER_GB if kind == "cpu" else GPUS[kind].memory_gb
        for kind in map(deployment.device_of, deployment.groups)
    }
    try:
        size_gb = weights_gb(spec)
    except BadInput:  # all that is known of such a model is that the smallest worker holds it
        shapes = map(deployment.shape, deployment.groups)
        size_gb = min((shape.num_gpus or 1) * memory_gb[shape.device] for shape in shapes)
        return Footprint(checkpoint_gb=size_gb, device_memory_gb=memory_gb)
    if deployment.device == "cpu":
        num_tokens = max(g.engine.num_blocks * g.engine.block_size for g in deployment.groups)
        kv_gb = 4 * config_of(spec).kv_values_per_token * num_tokens / 1e9  # in fp32
        memory_gb["cpu"] = 2 * size_gb + kv_gb  # the weights are there twice while they load
    return Footprint(checkpoint_gb=size_gb, device_memory_gb=memory_gb)


def _check_folder(deployment: Deployment, folder: Path, notes: list[str]) -> None:
    """A folder with only a config can be planned from, and may be filled where this runs."""
    if not (folder / "config.json").is_file():
        raise BadInput(f"checkpoint {deployment.checkpoint} has no config.json")
    backend = backend_of(deployment)
    if not backend.runs_model:
        return
    if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin")):
        if not (folder / "tokenizer.json").is_file():
            raise BadInput(f"checkpoint {deployment.checkpoint} {NO_TOKENIZER}")
    elif not (folder / "tokenizer.json").is_file():
        notes.append(
            f"{folder} has no weights or tokenizer: where this runs it must hold a whole "
            f"{deployment.weights} checkpoint, or else name one with --checkpoint"
        )
        return
    backend.check_config(deployment, folder)
