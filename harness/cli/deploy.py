"""`splitserve deploy`: write the files that run a layout without our supervisor."""

import argparse
import re
import shlex
import sys
from pathlib import Path
from typing import get_args

from msgspec import structs

from deploy.checkpoint import check_precision
from deploy.proxy import KEY_VARIABLE
from deploy.targets import compose, kubernetes, shell
from deploy.targets.image import default_image
from deploy.targets.processes import has_proxy
from deploy.targets.write import Target, on_target, target_files, write_files
from harness.cli import flags
from harness.mlperf.user_conf import user_conf
from harness.models import PRESETS
from harness.plan.api import plan
from harness.resolve import resolve
from harness.results import LayoutResult, Results, read_results
from harness.workload.load import load_workload
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.layout import Layout, parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import to_json

# Stored settings and rates hold only while these keys are as they were.
_PLANNED_KEYS = ({*flags.PLAN_KEYS, "engine", "prefill", "decode"}) - {
    "checkpoint",
    "layouts",
    "stream_interval",
}
_NAME = "[a-z0-9][a-z0-9._-]*"
_IMAGE = re.compile(rf"({_NAME}:\d+/)?({_NAME}/)*{_NAME}(:\w[\w.-]*)?", re.ASCII)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=get_args(Target), type=str.lower, required=True)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where to write")
    parser.add_argument(
        "--from",
        dest="results",
        type=Path,
        metavar="DIR",
        help="a plan or sweep: deploy its winner, or its --layout, with the same settings",
    )
    parser.add_argument("--image", metavar="NAME", help="the name of splitserve's own image")
    parser.add_argument("--qps", type=float, metavar="N", help="the rate in user.conf")
    flags.add_spec_arguments(parser, flags.DEPLOYMENT_KEYS + flags.RUN_KEYS + flags.NETWORK_KEYS)
    flags.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    if args.qps is not None and not 1e-6 <= args.qps <= 1e9:
        raise BadInput(f"--qps {args.qps:g}: give a rate from 0.000001 to 1e9")
    if args.image is not None and not _IMAGE.fullmatch(args.image):
        raise BadInput(f"--image {args.image}: write it like registry.example.com/splitserve:1")
    if args.spec and args.spec.is_dir():
        raise BadInput(f"{args.spec} is a folder: give a plan's or sweep's with --from")
    if args.results and args.spec:
        raise BadInput("--from brings its own spec: leave out the file, and change keys by flags")
    results = read_results(args.results.expanduser()) if args.results else None
    spec = flags.spec_from(args, structs.replace(results.spec, layouts=()) if results else None)
    layout = _chosen_layout(spec, results)
    spec = structs.replace(spec, layouts=(str(layout),))
    notes: list[str] = []
    result = _stored(results, spec, notes) if results else None
    if result is None:
        deployment = resolve(spec, layout, load_workload(spec) if spec.workload else None)
        result = _planned(spec, deployment, notes)
    if result is not None:
        deployment = resolve(spec, layout, groups=_streaming_as_asked(spec, result.groups))
    deployment = on_target(_with_checkpoint(deployment, notes), args.target)

    image = args.image or default_image()
    files = target_files(deployment, args.target, image)
    qps = args.qps or (result.qps if result and result.valid else None)
    if qps:
        files["user.conf"] = user_conf(spec, qps)
    if result and not result.valid:
        notes.append(f"{layout} met the bounds at no rate ({result.basis}): {result.limited_by}")
    if not qps:
        notes.append("there is no rate for LoadGen's user.conf: give one with --qps")
    notes += _advice(spec, deployment)
    if args.target == "kubernetes" and "/" not in image:
        notes.append(f"a cluster cannot pull {image}: name it in your registry with --image")
    folder = args.out.expanduser()
    write_files(folder, files)

    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    basis = result.basis if result and qps and not args.qps else None
    if args.json:
        summary = {"format": 1, "layout": str(layout), "target": args.target, "qps": qps}
        print(to_json(summary | {"basis": basis, "files": sorted(files), "notes": notes}), end="")
        return 0
    print(f"Wrote {layout} on the {deployment.backend} backend to {folder.absolute()}")
    if qps:
        print(f"user.conf asks for {qps:.4g} requests/s" + (f" ({basis})." if basis else "."))
    print("To start it:")
    for command in _next_steps(deployment, args.target, folder, image):
        print(f"  {command}")
    return 0


def _chosen_layout(spec: Spec, results: Results | None) -> Layout:
    if len(spec.layouts) > 1:
        raise BadInput(f"choose one of {', '.join(spec.layouts)} with --layout")
    if spec.layouts:
        return parse_layout(spec.layouts[0])
    if results is None:
        raise BadInput("give a layout with --layout, or a plan or sweep with --from")
    if results.best is None:
        raise BadInput("no layout there met the bounds: to deploy one anyway, give --layout")
    return parse_layout(results.best)


def _stored(results: Results, spec: Spec, notes: list[str]) -> LayoutResult | None:
    changed = [key for key in _PLANNED_KEYS if getattr(spec, key) != getattr(results.spec, key)]
    found = [each for each in results.layouts if each.layout == spec.layouts[0] and each.groups]
    if changed:
        notes.append(f"{', '.join(sorted(changed))} changed, so the settings are planned afresh")
    elif not found:
        notes.append(f"--from has no settings for {spec.layouts[0]}, so they are planned afresh")
    return found[0] if found and not changed else None


def _planned(spec: Spec, deployment: Deployment, notes: list[str]) -> LayoutResult | None:
    """None for a model that the planner does not know, or that cannot take the workload."""
    if any(group.costs is None for group in deployment.groups):
        return None
    try:
        result = plan(spec, load_workload(spec)).layouts[0]
    except BadInput as error:
        notes.append(f"the layout has default settings, since it cannot be planned: {error}")
        return None
    return result if result.groups else None


def _streaming_as_asked(spec: Spec, groups: tuple[WorkerGroup, ...]) -> tuple[WorkerGroup, ...]:
    if not spec.stream_interval:
        return groups
    engines = (structs.replace(g.engine, stream_interval=spec.stream_interval) for g in groups)
    return tuple(structs.replace(g, engine=e) for g, e in zip(groups, engines, strict=True))


def _advice(spec: Spec, deployment: Deployment) -> list[str]:
    """People want every token at once, and a benchmark at GPU rates wants few chunks."""
    if spec.stream_interval or deployment.device == "cpu":
        return []
    if (interval := deployment.groups[-1].engine.stream_interval) > 1:
        return [f"answers stream {interval} tokens a chunk, as in the sweep: see --stream-interval"]
    return ["answers stream token by token: for LoadGen at full rate, pass --stream-interval 50"]


def _with_checkpoint(deployment: Deployment, notes: list[str]) -> Deployment:
    """A hub id stays, for the machine that runs it to download. A folder becomes absolute."""
    checkpoint = deployment.checkpoint
    folder = Path(checkpoint).expanduser()
    on_trtllm = deployment.backend == "trtllm"
    if deployment.backend == "embedded" and deployment.weights in ("nvfp4", "fp8"):
        raise BadInput(f"only --backend trtllm has {deployment.weights} weights: see --weights")
    if folder.is_dir():
        for name in ("config.json", "tokenizer.json"):
            if not (folder / name).is_file():
                raise BadInput(f"checkpoint {checkpoint} has no {name}")
        if on_trtllm:
            check_precision(checkpoint, folder, deployment.weights)
        return structs.replace(deployment, checkpoint=str(folder.resolve()))
    if folder.is_absolute():
        notes.append(f"{folder} is not a folder here; it must be one where this runs")
        return structs.replace(deployment, checkpoint=str(folder))
    if not _HUB_ID.fullmatch(checkpoint):
        raise BadInput(f"--checkpoint {checkpoint} is not a folder, nor a hub id (owner/name)")
    unquantised = checkpoint in {preset.hub_id for preset in PRESETS.values()}
    if on_trtllm and unquantised and deployment.weights != "bf16":
        notes.append(
            f"{checkpoint} holds 16-bit weights, but the settings are for {deployment.weights}: "
            "before you start this, write it again with a quantised --checkpoint "
            "(docs/deploying.md says how to get one)"
        )
    return deployment


def _next_steps(deployment: Deployment, target: Target, folder: Path, image: str) -> list[str]:
    def path(name: str = "") -> str:
        return shlex.quote(str(folder.absolute() / name))

    steps = [f"export {KEY_VARIABLE}=..."] if has_proxy(deployment.network) else []
    if target == "shell":
        return [*steps, path(shell.FILE)]
    if target == "compose":
        return [*steps, f"docker compose -f {path(compose.FILE)} up --build"]
    if steps:
        secret = f'{kubernetes.KEY_SECRET} --from-literal=key="${KEY_VARIABLE}"'
        steps.append(f"kubectl create secret generic {secret}")
    return [
        *steps,
        f"docker build -t {image} {path()} && docker push {image}",
        f"kubectl apply -f {path(kubernetes.FILE)}",
    ]
