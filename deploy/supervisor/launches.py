"""The processes of `deploy/processes.py`, as they are started on this machine."""

import dataclasses
import os
import socket
import sys
from pathlib import Path

from deploy import processes
from deploy.backends import backend_of
from deploy.supervisor.process import Launch
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.files import write_atomically
from splitserve.runtime.api_key import KEY_FILE_VARIABLE, KEY_VARIABLE, endpoint_keys
from splitserve.runtime.child import LISTEN_FD
from splitserve.runtime.dynamo_settings import dynamo_environment

# These would make another Python load our packages in place of its own.
_OF_THIS_PYTHON = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")


class Launches:
    def __init__(self, deployment: Deployment, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in ("DYN_SYSTEM_PORT", KEY_VARIABLE, KEY_FILE_VARIABLE)
        }
        settings = dynamo_environment(deployment.network, run_dir / "discovery")
        self._settings = settings | {"PYTHONUNBUFFERED": "1"}
        self.adopt(deployment)

    def adopt(self, deployment: Deployment) -> None:
        """The router and the frontend read this deployment whenever they next start."""
        _write_config(deployment, self._run_dir)

    def front(self, deployment: Deployment, listener: socket.socket) -> list[dict[str, Launch]]:
        """The routers and the frontends, by name.

        Frontends alone get the key, and `listener`, which outlives their restarts.
        """
        kinds: dict[str, dict[str, Launch]] = {"router": {}, "frontend": {}}
        for process in processes.front(deployment, str(self._run_dir)):
            launch = self._launch(process, sys.executable)
            if process.name == "frontend":
                key = {KEY_VARIABLE: "\n".join(endpoint_keys(deployment.network))}
                launch = dataclasses.replace(
                    launch,
                    environment=launch.environment | key | {LISTEN_FD: str(listener.fileno())},
                    descriptors=(listener.fileno(),),
                )
            for each in processes.copies(deployment, process):
                kinds[process.name][each.name] = launch
        return list(kinds.values())

    def worker(
        self,
        name: str,
        deployment: Deployment,
        group: WorkerGroup,
        devices: tuple[str, ...],
        first_port: int,
    ) -> Launch:
        backend, folder = backend_of(deployment), self._run_dir / name
        _write_config(deployment, folder)
        process = processes.worker(name, deployment, group, str(folder), first_port)
        other_python = deployment.worker_python if process.image else None
        launch = self._launch(process, os.path.expanduser(other_python or sys.executable))
        environment = {
            name: value
            for name, value in launch.environment.items()
            if name in backend.kept_variables or not name.startswith(backend.unset_prefixes)
            if not (other_python and name in _OF_THIS_PYTHON)
        }
        kind = backend.device_kind(deployment.device)
        if kind == "gpu":
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        return dataclasses.replace(
            launch,
            environment=environment,
            cores=tuple(map(int, devices)) if kind == "cpu" else (),
            hung_s=process.hung_s,
        )

    def _launch(self, process: processes.Process, python: str) -> Launch:
        return Launch(
            command=[python, *process.arguments],
            environment=process.defaults | self._inherited | self._settings | process.environment,
        )


def reachable(host: str) -> str:
    """An address at which this machine can reach a server that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)


def _write_config(deployment: Deployment, folder: Path) -> None:
    for name, text in processes.config_files(deployment).items():
        write_atomically(folder / name, text)
