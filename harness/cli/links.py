"""What carries the KV where workers do not share a machine's links, and so what to plan on."""

import re
from collections.abc import Iterable

from msgspec import structs

from deploy.backends import backend_of
from harness.plan.costs.gpus import GPUS
from splitserve.config.layout import Layout
from splitserve.config.spec import Spec
from splitserve.config.worker_shape import RACK_DEVICES
from splitserve.errors import BadInput

# What device plugins call a network card that does RDMA, as in rdma/ib or vpc.amazonaws.com/efa.
_RDMA_NAME = re.compile(r"rdma|roce|infiniband|mlnx|mlx|hostdev|(?<![a-z])(ib|efa)(?![a-z])", re.I)


def has_gpu_handoffs(spec: Spec, layout: Layout) -> bool:
    return spec.device != "cpu" and layout.prefill is not None


def over_network(spec: Spec, layout: Layout, notes: list[str]) -> Spec:
    """The spec of a layout whose prefill and decode workers are in different pods or machines."""
    if not has_gpu_handoffs(spec, layout):
        return spec
    [device, *others] = {pool.shape(spec.device).device for pool in layout.pools}
    link = spec.link or ("network" if others else GPUS[device].usual_link(layout.num_devices))
    if link == "network":
        return spec
    notes.append(
        f"the KV crosses the network, so {layout} is planned on that and not on {link}: "
        "give `plan` and `size` --link network too, since their answers may differ"
    )
    return structs.replace(spec, link="network")


def check_pod_links(spec: Spec, layout: Layout, resources: Iterable[str]) -> None:
    """A pod sees only its own GPUs. Without RDMA it would reach the others over TCP."""
    if backend_of(spec).device_kind(spec.device) != "gpu":
        return
    shape = layout.decode.shape(spec.device)
    if not layout.prefill and (shape.num_machines == 1 or shape.device in RACK_DEVICES):
        return
    if not any(spec.link == "network" or _RDMA_NAME.search(name) for name in resources):
        raise BadInput(
            f"on Kubernetes {layout} needs RDMA, or its pods would talk over TCP, far slower than "
            "any plan: name your cluster's devices, as in --worker-resource rdma/ib=1 (with "
            "--link network if their name does not say RDMA), or use --target compose on one "
            "machine, or aggregated workers that each fit in one"
        )
