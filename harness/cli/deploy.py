"""`splitserve deploy`: write the files that run a layout without our supervisor."""

import argparse
import re
import shlex
import sys
from pathlib import Path
from typing import get_args

from msgspec import structs

from deploy.targets import compose, shell
from deploy.targets.containers import downloads
from deploy.targets.describe import cluster_notes, one_machine_notes, title_of
from deploy.targets.image import default_image
from deploy.targets.options import TargetOptions
from deploy.targets.write import Target, on_target, target_files, write_files
from harness.cli import deploy_cluster, flags
from harness.cli.deploy_settings import (
    check_fleet,
    chosen_layout,
    footprint_of,
    settings_for,
    with_checkpoint,
)
from harness.cli.links import check_pod_links, has_gpu_handoffs, over_network
from harness.mlperf.user_conf import user_conf
from harness.plan.from_spec.streaming import streaming_for
from harness.resolve import resolve
from harness.results import LayoutResult, Results, read_results
from splitserve.config.deployment import Deployment
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import to_json
from splitserve.runtime.api_key import KEY_VARIABLE, needs_key

_KEYS = (*flags.DEPLOYMENT_KEYS, "replicas", *flags.RUN_KEYS, *flags.NETWORK_KEYS)
_NAME = "[a-z0-9][a-z0-9._-]*"
_IMAGE = re.compile(rf"({_NAME}:\d+/)?({_NAME}/)*{_NAME}(:\w[\w.-]*)?", re.ASCII)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", choices=get_args(Target), type=str.lower, required=True, help="what will run it"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where to write")
    parser.add_argument(
        "--from",
        dest="results",
        type=Path,
        metavar="DIR",
        help="a plan, sweep or size: deploy its winner, or its --layout, with the same settings",
    )
    parser.add_argument("--image", metavar="NAME", help="the name of splitserve's own image")
    parser.add_argument("--qps", type=float, metavar="N", help="the rate in user.conf")
    flags.add_spec_arguments(parser, _KEYS)
    flags.add_autoscale_arguments(
        parser, "--autoscale", action="store_true", help="on Kubernetes, add a pod that scales it"
    )
    flags.add_json_argument(parser)
    deploy_cluster.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _check_arguments(args)
    cluster = deploy_cluster.cluster_from(args)
    results = _stored(args)
    spec = flags.spec_from(args, structs.replace(results.spec, layouts=()) if results else None)
    layout = chosen_layout(spec, results)
    spec = structs.replace(spec, layouts=(str(layout),))
    notes: list[str] = []
    on_cluster = args.target == "kubernetes"
    crosses_pods = on_cluster and has_gpu_handoffs(spec, layout)
    if crosses_pods and args.spec_key_link not in (None, "network"):
        raise BadInput(f"--link {spec.link}: on Kubernetes the KV can only cross the network")
    if on_cluster:
        check_pod_links(spec, layout, cluster.worker_resources)
        spec = over_network(spec, layout, notes)
    autoscaling = row = planned_qps = None
    if args.autoscale:
        deployment, autoscaling = deploy_cluster.autoscaled(args, spec, layout, notes)
        notes += ["the settings are planned afresh, for any lengths"] * bool(results)
    else:
        planned = settings_for(spec, layout, results, crosses_pods=crosses_pods)
        row = planned.row
        if results and not args.spec_key_replicas:
            check_fleet(args.results.expanduser(), results, spec, row)
        notes += planned.notes
        planned_qps = _rate(spec, row, notes)
        notes += streaming_for(spec, planned.groups).notes
        deployment = resolve(spec, layout, groups=planned.groups)
    deployment = on_target(with_checkpoint(deployment, notes), args.target)
    deploy_cluster.check_volumes(cluster, deployment)

    footprint = footprint_of(spec, deployment)
    options = TargetOptions(
        image=args.image or default_image(),
        footprint=footprint,
        cluster=cluster,
        autoscaling=autoscaling,
    )
    files = target_files(deployment, args.target, options)
    if qps := args.qps or planned_qps:
        files["user.conf"] = user_conf(spec, qps)
    elif not args.autoscale:
        notes.append("there is no rate for LoadGen's user.conf: give one with --qps")
    notes += cluster_notes(deployment, options) if on_cluster else one_machine_notes(deployment)
    folder = args.out.expanduser()
    write_files(folder, files)

    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    basis = row.basis if row and planned_qps and not args.qps else None
    if args.json:
        summary = {"format": 1, "layout": str(deployment.layout), "replicas": deployment.replicas}
        summary |= {"target": args.target, "qps": qps, "basis": basis}
        print(to_json(summary | {"files": sorted(files), "notes": notes}), end="")
        return 0
    print(f"Wrote {title_of(deployment)} to {folder.absolute()}")
    if qps:
        print(f"user.conf asks for {qps:.4g} requests/s" + (f" ({basis})." if basis else "."))
    print("To start it:")
    for command in _next_steps(deployment, args.target, folder, options.image):
        print(f"  {command}")
    return 0


def _check_arguments(args: argparse.Namespace) -> None:
    if not args.autoscale:
        flags.refuse_autoscale_arguments(args, "--autoscale")
    elif args.target != "kubernetes":
        raise BadInput("--autoscale is for --target kubernetes; on one machine, `serve` has it too")
    if args.qps is not None and not 1e-6 <= args.qps <= 1e9:
        raise BadInput(f"--qps {args.qps:g}: give a rate from 0.000001 to 1e9")
    if args.image is not None and not _IMAGE.fullmatch(args.image):
        raise BadInput(f"--image {args.image}: write it like registry.example.com/splitserve:1")
    if args.spec and args.spec.is_dir():
        raise BadInput(f"{args.spec} is a folder: give a plan's, sweep's or fleet's with --from")
    if args.results and args.spec:
        raise BadInput("--from brings its own spec: leave out the file, and change keys by flags")


def _stored(args: argparse.Namespace) -> Results | None:
    """Of the offers that `size` compared, `--device` chooses one."""
    if not args.results:
        return None
    device = "+".join(kind for kind, _ in args.spec_key_device or ())
    return read_results(args.results.expanduser(), device or None)


def _rate(spec: Spec, row: LayoutResult | None, notes: list[str]) -> float | None:
    """The rate of all the replicas, if the row is of an open loop that met the bounds."""
    if row is None:
        return None
    if row.concurrency:
        notes.append(f"{row.layout} ran in a closed loop, which finds no rate of arrivals")
        return None
    if not row.valid:
        notes.append(f"{row.layout} met the bounds at no rate ({row.basis}): {row.limited_by}")
        return None
    if row.confirmed and row.confirmed.valid:  # a sweep's last run, with admission as it is served
        return row.confirmed.qps * spec.replicas
    if row.confirmed:
        notes.append(f"the sweep could not repeat {row.layout}'s rate with admission on")
        return None
    return row.qps * spec.replicas


def _next_steps(deployment: Deployment, target: Target, folder: Path, image: str) -> list[str]:
    def path(name: str) -> str:
        return shlex.quote(str(folder.absolute() / name))

    steps = [f"export {KEY_VARIABLE}=...  # a key a line"] if needs_key(deployment.network) else []
    if target == "shell":
        return [*steps, path(shell.FILE)]
    if downloads(deployment):
        steps.append("export HF_TOKEN=...  # empty for a model that is not gated")
    if target == "compose":
        return [*steps, f"docker compose -f {path(compose.FILE)} up --build"]
    return [*steps, *deploy_cluster.apply_commands(deployment, folder, image)]
