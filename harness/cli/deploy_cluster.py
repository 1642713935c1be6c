"""The flags of `splitserve deploy` that are only for Kubernetes, and the commands that follow."""

import argparse
import re
import shlex
from pathlib import Path

import msgspec

from deploy.backends import backend_of
from deploy.targets import kubernetes, pod_fields, pods
from deploy.targets.containers import downloads
from deploy.targets.options import Cluster
from harness.results import Offer, read_sizing
from splitserve.config.deployment import Deployment
from splitserve.config.layout import MAX_WORKERS, Layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.runtime.api_key import KEY_VARIABLE, needs_key

_NAME = "[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_TAINT = (
    rf"(?P<key>({_NAME}/)?{_WORD})(=(?P<value>{_WORD}))?"
    "(:(?P<effect>NoSchedule|PreferNoSchedule|NoExecute))?"
)
_A_NAME = (_NAME, "a name has lower-case letters, digits, - and .")
# The form of each flag's value, and how to say so.
_FORMS = {
    "storage_class": _A_NAME,
    "weights_claim": _A_NAME,
    "image_pull_secret": _A_NAME,
    "monitoring_namespace": _A_NAME,
    "worker_resource": (rf"{_NAME}/{_WORD}=[1-9]\d{{0,5}}", "write it like rdma/ib=1"),
    "toleration": (_TAINT, "write it as the node's taint, like team=search:NoSchedule"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "for --target kubernetes", f"For other fields of the pods, put {pod_fields.FILE} in --out."
    )
    group.add_argument(
        "--storage-class", metavar="NAME", help="of the volume that a hub id is downloaded to"
    )
    group.add_argument(
        "--weights-claim",
        metavar="NAME",
        help="an existing volume claim to download to, or in which --checkpoint is a path",
    )
    group.add_argument(
        "--worker-resource",
        action="append",
        metavar="NAME=N",
        help="a resource for each pod of a worker; a split needs RDMA: rdma/ib=1 (repeatable)",
    )
    group.add_argument(
        "--toleration",
        action="append",
        metavar="KEY[=VALUE][:EFFECT]",
        help="a taint of the nodes that workers may run on (repeatable)",
    )
    group.add_argument(
        "--image-pull-secret",
        action="append",
        metavar="NAME",
        help="a Secret with which the pods pull their images (repeatable)",
    )
    group.add_argument(
        "--monitoring-namespace",
        metavar="NAME",
        help=f"where Prometheus runs (default: {Cluster().monitoring_namespace})",
    )


def cluster_from(args: argparse.Namespace) -> Cluster:
    on_cluster = args.target == "kubernetes"
    for name, (form, advice) in _FORMS.items():
        flag, given = "--" + name.replace("_", "-"), getattr(args, name)
        for value in [given] if isinstance(given, str) else given or ():
            if not on_cluster:
                raise BadInput(f"{flag} is only for --target kubernetes")
            if not re.fullmatch(form, value, re.ASCII):
                raise BadInput(f"{flag} {value!r}: {advice}")
    if args.storage_class and args.weights_claim:
        raise BadInput("--weights-claim names a volume that exists: leave out --storage-class")
    resources = dict(each.split("=") for each in args.worker_resource or ())
    if pods.GPU in resources:
        raise BadInput(f"--worker-resource {pods.GPU}: the layout gives a worker's GPUs")
    fields_file = args.out.expanduser() / pod_fields.FILE
    return Cluster(
        storage_class=args.storage_class,
        weights_claim=args.weights_claim,
        worker_resources=resources,
        tolerations=list(map(_toleration, args.toleration or ())),
        image_pull_secrets=args.image_pull_secret or [],
        monitoring_namespace=args.monitoring_namespace or Cluster().monitoring_namespace,
        pod_fields=pod_fields.read_pod_fields(fields_file) if on_cluster else {},
    )


def autoscaled(
    args: argparse.Namespace, spec: Spec, layout: Layout, notes: list[str]
) -> tuple[Deployment, str]:
    """The replicas become one fleet. The text is the autoscaler's settings."""
    from harness.autoscale.deployments import resolve_autoscaled
    from harness.autoscale.workers import Limits

    if not spec.devices:
        raise BadInput("--autoscale: give the most devices that it may use with --devices")
    *prefill, last = (
        msgspec.structs.replace(pool, count=pool.count * spec.replicas) for pool in layout.pools
    )
    most = spec.devices * (1 if args.spec_key_devices else spec.replicas)
    least, start_s = args.min_devices, args.start_s
    if preview := _preview(args.results, spec):
        least = preview.min_devices if least is None else least
        start_s = preview.start_s if start_s is None else start_s
        split = next((step.layout for step in preview.schedule if "+" in step.layout), None)
        if split and not prefill:
            notes.append(f"the preview also used prefill workers: for those, give --layout {split}")
    limits = Limits(least, min(most, MAX_WORKERS), start_s)
    fleet = Layout(prefill[0] if prefill else None, last)
    deployment, capacity, more = resolve_autoscaled(spec, fleet, limits, may_add_pool=False)
    notes += more
    return deployment, msgspec.json.encode(capacity.settings).decode()


def _preview(source: Path | None, spec: Spec) -> Offer | None:
    """The offer that `--from` deploys, if that is a preview of autoscaling."""
    sizing = read_sizing(source.expanduser()) if source else None
    offers = sizing.offers if sizing else ()
    return next((each for each in offers if each.schedule and each.device == spec.device), None)


def check_volumes(cluster: Cluster, deployment: Deployment) -> None:
    if cluster.storage_class and not downloads(deployment):
        raise BadInput("--storage-class is for downloading a hub id, and there is none to download")
    if cluster.weights_claim and not backend_of(deployment).runs_model:
        raise BadInput(f"--weights-claim: --backend {deployment.backend} loads no weights")


def apply_commands(deployment: Deployment, folder: Path, image: str) -> list[str]:
    def path(name: str = "") -> str:
        return shlex.quote(str(folder.absolute() / name))

    create, steps = "kubectl create secret generic", []
    if needs_key(deployment.network):
        first_key = f'"$(printenv {KEY_VARIABLE} | head -n 1)"'
        steps.append(f'{create} {pods.KEY_SECRET} --from-literal=key="${KEY_VARIABLE}"')
        steps.append(f"{create} {pods.METRICS_KEY_SECRET} --from-literal=key={first_key}")
    if downloads(deployment):
        steps.append(f'{create} {pods.HUB_SECRET} --from-literal=HF_TOKEN="$HF_TOKEN"')
    return [
        *steps,
        f"docker build -t {image} {path()} && docker push {image}",
        f"kubectl apply -f {path(kubernetes.FILE)}",
        f"kubectl apply -f {path(kubernetes.MONITORING_FILE)}  # with the Prometheus Operator",
    ]


def _toleration(taint: str) -> dict[str, str]:
    parts = re.fullmatch(_TAINT, taint, re.ASCII)
    assert parts
    given = {name: value for name, value in parts.groupdict().items() if value}
    return given | {"operator": "Equal" if "value" in given else "Exists"}
