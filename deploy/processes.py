"""The one list of a deployment's processes, which the supervisor runs and the targets write."""

import itertools

import msgspec

from deploy.backends import Address, backend_of
from deploy.backends.backend import DEPLOYMENT_FILE
from deploy.backends.builtin import ONE_THREAD, module_arguments
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import to_json
from splitserve.runtime.dynamo_settings import own_address

PARTS = ("router", "prefill", "decode")  # each can run on machines of its own
# Written files cannot ask for free ports, so their workers' ports count up from here.
FIRST_WORKER_PORT = 5600


class Process(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    arguments: list[str]  # what follows `python`
    environment: dict[str, str] = {}  # beside Dynamo's settings and the worker's devices
    defaults: dict[str, str] = {}  # more of it, which the user's own environment may override
    image: str | None = None  # NVIDIA's, or --worker-python; None for our image and our Python
    group: WorkerGroup | None = None  # None unless it is a worker
    hung_s: float | None = None  # of NVIDIA's workers, which are asked on Dynamo's health route


def config_files(deployment: Deployment) -> dict[str, str]:
    """What the processes read from their `config_dir`, by name."""
    files = {DEPLOYMENT_FILE: to_json(deployment)}
    for group in deployment.groups:
        files |= backend_of(deployment).config_files(deployment, group)
    return files


def fleet(deployment: Deployment) -> Layout:
    """The layout with all its replicas, whose workers stand in the same pools behind one router.

    If one pool names its kind of GPU, both do.
    """
    names_kinds = any(pool.device for pool in deployment.layout.pools)
    pools = [
        msgspec.structs.replace(
            group.pool,
            count=group.pool.count * deployment.replicas,
            device=deployment.device_of(group) if names_kinds else None,
        )
        for group in deployment.groups
    ]
    return Layout(pools[0] if len(pools) > 1 else None, pools[-1])


def shares_devices(deployment: Deployment) -> bool:
    """Whether the layout is larger than the devices, as only --oversubscribe allows."""
    return deployment.layout.num_devices > deployment.num_devices


def part_of(pool: Pool) -> str:
    return "prefill" if pool.role is Role.PREFILL else "decode"


def worker(
    name: str, deployment: Deployment, group: WorkerGroup, config_dir: str, first_port: int | None
) -> Process:
    """With a `first_port` it shares this machine. Without, it has a pod to itself."""
    backend = backend_of(deployment)
    address = None if first_port is None else Address(*own_address(deployment.network), first_port)
    return Process(
        name=name,
        arguments=backend.arguments(deployment, group, config_dir, address),
        environment=backend.environment(deployment, group, address),
        defaults=backend.defaults(deployment.device_of(group)),
        image=backend.image,
        group=group,
        hung_s=backend.hung_s(deployment, group),
    )


def pools(deployment: Deployment, config_dir: str) -> list[Process]:
    """One process for each pool, to be run in as many pods as `fleet` gives the pool workers."""
    return [
        worker(group.pool.role.value, deployment, group, config_dir, None)
        for group in deployment.groups
    ]


def workers(deployment: Deployment, config_dir: str) -> list[Process]:
    """Every worker of `fleet` on one machine, prefill first, as devices are assigned."""
    named = [
        (f"{pool.role}-{index}", group)
        for group, pool in zip(deployment.groups, fleet(deployment).pools, strict=True)
        for index in range(pool.count)
    ]
    sizes = (backend_of(deployment).num_ports(deployment, group) for _, group in named)
    first_ports = itertools.accumulate(sizes, initial=FIRST_WORKER_PORT)
    return [
        worker(name, deployment, group, config_dir, port)
        for (name, group), port in zip(named, first_ports, strict=False)
    ]


def front(deployment: Deployment, config_dir: str) -> list[Process]:
    """What stands between the workers and a client, from the workers outwards. One of each kind."""
    modules = {"router": "router"} if deployment.router == "splitserve" else {}
    return [
        Process(name=name, arguments=module_arguments(module, config_dir), defaults=ONE_THREAD)
        for name, module in (modules | {"frontend": "router.frontend"}).items()
    ]


def copies(deployment: Deployment, process: Process) -> list[Process]:
    """As many of a process of `front` as one machine runs."""
    network = deployment.network
    count = network.routers if process.name == "router" else network.frontends
    names = [f"{process.name}-{index}" for index in range(count)] if count > 1 else [process.name]
    return [msgspec.structs.replace(process, name=name) for name in names]


def watchdog_options(deployment: Deployment, process: Process) -> list[str]:
    """What stands between `deploy/watchdog.py` and the process's own command."""
    hung = [f"--hung-s={process.hung_s:g}"] if process.hung_s else []
    return [f"--frozen-s={deployment.deadlines.frozen_s:g}", *hung]


def check_front(spec: Spec) -> None:
    if spec.router == "dynamo" and (spec.routers > 1 or spec.frontends > 1):
        raise BadInput(
            "--frontends and --routers need our router: under --router dynamo, each frontend "
            "would route by its own requests alone"
        )
