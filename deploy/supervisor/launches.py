"""The command and environment of each kind of child."""

import os
import socket
import sys
from pathlib import Path

from deploy import proxy
from deploy.backends import trtllm
from deploy.supervisor.process import Launch
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.layout import Role
from splitserve.files import write_json
from splitserve.runtime.child import LISTEN_FD
from splitserve.runtime.dynamo_settings import dynamo_environment

# Each of these libraries would start a thread for every core, in every process.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# These would make another Python load our packages in place of its own.
_OF_THIS_PYTHON = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")


class Launches:
    def __init__(self, deployment: Deployment, run_dir: Path) -> None:
        self._run_dir = run_dir
        inherited = {k: v for k, v in os.environ.items() if k != "DYN_SYSTEM_PORT"}
        inherited.pop(proxy.KEY_VARIABLE, None)
        settings = dynamo_environment(deployment.network, run_dir / "discovery")
        self._environment = inherited | settings | {"PYTHONUNBUFFERED": "1"}
        self.adopt(deployment)

    def adopt(self, deployment: Deployment) -> None:
        """The router and the frontend read this deployment whenever they next start."""
        write_json(self._run_dir / "deployment.json", deployment)

    def router(self) -> Launch:
        return Launch(command=self._ours("router"), environment=_ONE_THREAD | self._environment)

    def frontend(self, listener: socket.socket) -> Launch:
        return Launch(
            command=self._ours("router.frontend"),
            environment=_ONE_THREAD | self._environment | {LISTEN_FD: str(listener.fileno())},
            descriptors=(listener.fileno(),),
        )

    def proxy(self, host: str, port: int, upstream_port: int) -> Launch:
        return Launch(
            command=proxy.proxy_command(host, port, upstream_port),
            environment=dict(os.environ),
            probe="connect",
            address=(reachable(host), port),
        )

    def worker(
        self, name: str, deployment: Deployment, group: WorkerGroup, devices: tuple[str, ...]
    ) -> Launch:
        folder = self._run_dir / name
        if not deployment.has_own_workers:
            command, added = trtllm.worker_launch(deployment, group, devices, folder)
            dropped = _OF_THIS_PYTHON if deployment.worker_python else ()
            environment = {k: v for k, v in self._environment.items() if k not in dropped}
            return Launch(command=command, environment=environment | added, probe="health")
        write_json(folder / "deployment.json", deployment)
        module = "prefill" if group.pool.role is Role.PREFILL else "decode"
        environment, is_real = _ONE_THREAD | self._environment, deployment.backend == "embedded"
        on_gpu = is_real and deployment.device != "cpu"
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(devices) if on_gpu else ""
        environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        return Launch(
            command=self._ours(module, folder),
            environment=environment,
            cores=tuple(map(int, devices)) if is_real and not on_gpu else (),
        )

    def _ours(self, module: str, folder: Path | None = None) -> list[str]:
        deployment = (folder or self._run_dir) / "deployment.json"
        return [sys.executable, "-P", "-m", module, "--deployment", str(deployment)]


def reachable(host: str) -> str:
    """An address at which this machine can reach a server that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
