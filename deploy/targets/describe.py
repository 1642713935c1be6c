"""Words for whoever reads or starts a written deployment: its title, and what to watch for."""

from deploy.backends import backend_of
from deploy.targets import pod_fields
from deploy.targets.containers import downloads
from deploy.targets.machines import GPU_PRODUCTS, PRODUCT_LABEL, spanning_groups, uses_gpus
from deploy.targets.options import TargetOptions
from deploy.targets.pods import joins_rack
from splitserve.config.deployment import Deployment
from splitserve.config.worker_shape import gpus_per_machine


def title_of(deployment: Deployment) -> str:
    copies = f"{deployment.replicas} replicas of " if deployment.replicas > 1 else ""
    return f"{copies}{deployment.layout} on the {deployment.backend} backend"


def one_machine_notes(deployment: Deployment) -> list[str]:
    notes = backend_of(deployment).open_ports(deployment.layout)
    num_gpus = min(deployment.layout.num_devices, deployment.num_devices) * deployment.replicas
    kinds = list(dict.fromkeys(map(deployment.device_of, deployment.groups)))
    if uses_gpus(deployment) and (len(kinds) > 1 or num_gpus > gpus_per_machine(kinds[0])):
        gpus = " and ".join(kinds) if len(kinds) > 1 else num_gpus
        other = "use --target kubernetes"
        if deployment.replicas > 1:
            other += ", or write --replicas 1 and start that on each"
        notes = [*notes, f"this needs {gpus} GPUs in one machine: for several machines, {other}"]
    return notes


def cluster_notes(deployment: Deployment, options: TargetOptions) -> list[str]:
    notes = []
    if "/" not in options.image:
        notes.append(
            f"a cluster cannot pull {options.image}: name it in your registry with --image"
        )
    if downloads(deployment) and not (
        options.cluster.storage_class or options.cluster.weights_claim
    ):
        notes.append(
            "the weights go to a ReadWriteMany volume of the default storage class: if that has "
            "none, give --storage-class or --weights-claim"
        )
    if uses_gpus(deployment):
        kinds = dict.fromkeys(map(deployment.device_of, deployment.groups))
        products = " and ".join(" or ".join(GPU_PRODUCTS[kind]) for kind in kinds)
        notes.append(f"workers start only on nodes whose {PRODUCT_LABEL} is {products}")
    if options.cluster.pod_fields:
        notes.append(f"the pods have your fields from {pod_fields.FILE}")
    if spanning_groups(deployment):
        notes.append("a worker spans machines, so the cluster needs Grove or LeaderWorkerSet")
    if any(joins_rack(deployment, group) for group in deployment.groups):
        notes.append("workers use NVLink between machines, which needs NVIDIA's DRA driver")
    return notes
