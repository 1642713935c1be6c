"""A Compose file for one machine.

The containers share the host's network, the workers also its IPC namespace and in a split its
processes, and a worker is given every GPU and told which to use. CUDA IPC needs all of that, or
the KV would cross by TCP.
"""

from pathlib import Path
from typing import Any

from deploy import processes, topology, watchdog
from deploy.backends import shares_virtual_memory
from deploy.processes import Process
from deploy.supervisor.launches import reachable
from deploy.targets.containers import (
    CONFIG_DIR,
    HUB_HOME,
    STARTUP_S,
    arguments_in_container,
    download_process,
    downloads,
    frontend_check,
    grace_period_s,
    in_container,
    literal,
    to_yaml,
)
from deploy.targets.describe import title_of
from deploy.targets.image import CACHE_DIR, USER
from deploy.targets.machines import uses_gpus
from deploy.targets.options import TargetOptions
from deploy.targets.resources import resources_of
from splitserve.config.deployment import Deployment
from splitserve.errors import BadInput
from splitserve.runtime.api_key import KEY_FILE_VARIABLE, KEY_VARIABLE
from splitserve.runtime.dynamo_settings import CREDENTIALS, dynamo_environment

FILE = "compose.yaml"

_HEADING = """\
{title}, written by `splitserve deploy`.
Start it with `docker compose up --build`. Secrets come from that command's environment."""
_WATCHDOG = "watchdog.py"
_MAX_OPEN_FILES = 1_048_576
_FIRST_HEALTH_PORT = 18100  # on loopback; Dynamo takes none above 32767
_GET = (  # our image has no curl
    "import sys, urllib.request as web; "
    "web.build_opener(web.ProxyHandler({})).open(sys.argv[1], None, 4)"
)

Service = dict[str, Any]


def compose_files(deployment: Deployment, options: TargetOptions) -> dict[str, str]:
    file = _ComposeFile(deployment, options)
    heading = _HEADING.format(title=title_of(deployment))
    return {FILE: to_yaml(heading, file.document()), **file.configs}


class _ComposeFile:
    def __init__(self, deployment: Deployment, options: TargetOptions) -> None:
        self._deployment, self._folders = in_container(deployment)
        self._options = options
        self.configs = processes.config_files(self._deployment)
        self.configs[_WATCHDOG] = Path(watchdog.__file__).read_text()  # NVIDIA's image lacks it
        self._downloads = downloads(deployment)

    def document(self) -> dict[str, Any]:
        """Each service depends on those behind it, so Compose stops the client's side first."""
        deployment = self._deployment
        services = {"download": self._download()}
        workers = processes.workers(deployment, CONFIG_DIR)
        for index, (worker, gpus) in enumerate(zip(workers, _gpus(deployment), strict=True)):
            services[worker.name] = self._worker(worker, gpus, _FIRST_HEALTH_PORT + index)
        behind = [worker.name for worker in workers]
        for process in processes.front(deployment, CONFIG_DIR):
            names = [each.name for each in processes.copies(deployment, process)]
            for index, name in enumerate(names, len(workers)):
                service = self._front(process, _FIRST_HEALTH_PORT + index)
                services[name] = service | {"depends_on": [*behind]}
            behind = names
        secrets = {"api_keys": {"file": f"${{{KEY_FILE_VARIABLE}:-/dev/null}}"}}
        if self._downloads:
            secrets["hub_token"] = {"environment": "HF_TOKEN"}
        return {
            "name": deployment.network.namespace,
            "services": services,
            "volumes": {"cache": {}},
            "secrets": secrets,
        }

    def _download(self) -> Service:
        """It runs first, which also gives a new volume the owner that our image has for it."""
        service = self._service(download_process(self._deployment))
        del service["pull_policy"]
        return service | {"build": ".", "restart": "no"}

    def _worker(self, worker: Process, gpus: tuple[str, ...], health_port: int) -> Service:
        assert worker.group
        service: Service = self._watched(worker) | {"ipc": "host"}
        if self._deployment.layout.prefill:
            service["pid"] = "host"
            if shares_virtual_memory(self._deployment, worker.group):
                # Or Docker's filter refuses pidfd_getfd. Our user gains no right by it, and needs
                # none: under Yama's usual scope of 1, UCX lets the same user's processes trace it.
                service["cap_add"] = ["SYS_PTRACE"]
        service["ulimits"] |= {"memlock": -1, "stack": 64 * 2**20}
        if gpus:
            service["environment"]["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            every_gpu = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
            service["deploy"]["resources"]["reservations"]["devices"] = [every_gpu]
        service["depends_on"] = {"download": {"condition": "service_completed_successfully"}}
        return _with_dynamo_health(service, health_port)

    def _front(self, process: Process, health_port: int) -> Service:
        service, network = self._watched(process), self._deployment.network
        if process.name == "router":
            return _with_dynamo_health(service, health_port)
        # Both are optional, and Compose refuses to make a secret of a variable that is not set.
        service["environment"] |= {
            KEY_VARIABLE: None,
            KEY_FILE_VARIABLE: f"${{{KEY_FILE_VARIABLE}:+/run/secrets/api_keys}}",
        }
        service["secrets"] = [*service.get("secrets", ()), "api_keys"]
        check = frontend_check(network.port, "/health", reachable(network.host))
        return service | _healthcheck(check)

    def _watched(self, process: Process) -> Service:
        """Docker restarts a container that ends, and only labels one that is unhealthy."""
        service, options = (
            self._service(process),
            processes.watchdog_options(self._deployment, process),
        )
        service["command"][:0] = ["python3", f"{CONFIG_DIR}/{_WATCHDOG}", *options]
        return service

    def _service(self, process: Process) -> Service:
        resources = resources_of(process, self._deployment, self._options.footprint)
        return {
            "image": literal(process.image or self._options.image),
            **({} if process.image else {"pull_policy": "never"}),
            "command": ["python3", *arguments_in_container(self._deployment, process)],
            "environment": self._environment(process),
            **({"secrets": ["hub_token"]} if self._downloads else {}),
            "volumes": self._mounts(),
            "user": USER,
            "network_mode": "host",
            "ulimits": {"nofile": _MAX_OPEN_FILES},
            # Cores have no limit: Docker refuses one above the machine's count, which we lack.
            "deploy": {
                "resources": {
                    "reservations": {
                        "cpus": str(resources.cores),
                        "memory": f"{resources.memory_gib}g",
                    },
                    "limits": {"memory": f"{resources.max_memory_gib}g"},
                }
            },
            "restart": "unless-stopped",
            "stop_grace_period": f"{grace_period_s(self._deployment)}s",
            "logging": {"driver": "local"},  # which rotates; the default grows without limit
        }

    def _environment(self, process: Process) -> dict[str, str | None]:
        network = self._deployment.network
        settings = dynamo_environment(network, Path(CACHE_DIR, "discovery"))
        settings |= process.defaults | process.environment | {"HF_HOME": HUB_HOME}
        if self._downloads:
            settings["HF_TOKEN_PATH"] = "/run/secrets/hub_token"
        # A name without a value is passed through from whoever runs Compose.
        passed = dict.fromkeys(CREDENTIALS if network.etcd else ())
        return {**{name: literal(value) for name, value in settings.items()}, **passed}

    def _mounts(self) -> list[dict[str, Any]]:
        mounts = [{"type": "volume", "source": "cache", "target": CACHE_DIR}]
        mounts += [_read_only(f"./{name}", f"{CONFIG_DIR}/{name}") for name in self.configs]
        return mounts + [_read_only(folder, mount) for mount, folder in self._folders.items()]


def _with_dynamo_health(service: Service, port: int) -> Service:
    """Dynamo's runtime answers on this port, with 200 once the process takes requests."""
    service["environment"] |= {
        "DYN_SYSTEM_PORT": str(port),
        "DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS": '["generate"]',
    }
    return service | _healthcheck(["python3", "-c", _GET, f"http://127.0.0.1:{port}/health"])


def _healthcheck(command: list[str]) -> Service:
    timing = {"interval": "10s", "timeout": "5s", "retries": 3, "start_period": f"{STARTUP_S}s"}
    return {"healthcheck": {"test": ["CMD", *command], **timing}}


def _gpus(deployment: Deployment) -> list[tuple[str, ...]]:
    """By this machine's links if it has the GPUs; else in index order, if they are of one kind."""
    pools = processes.fleet(deployment).pools
    num_gpus = deployment.num_devices * deployment.replicas
    if not uses_gpus(deployment):
        return [()] * sum(pool.count for pool in pools)
    if pools[0].device and not topology.visible_gpus():
        raise BadInput(
            f"a Compose file names GPUs by index, so write {deployment.layout} on the machine that "
            "has them, or use --target shell, which finds each kind when it starts"
        )
    if pools[0].device or len(topology.visible_gpus()) >= num_gpus:
        may_share = processes.shares_devices(deployment)
        return topology.assign_gpus(pools, deployment.device, may_share=may_share, most=num_gpus)
    return topology.place(pools, [str(index) for index in range(num_gpus)], {})


def _read_only(source: str, target: str) -> dict[str, Any]:
    return {"type": "bind", "source": literal(source), "target": target, "read_only": True}
