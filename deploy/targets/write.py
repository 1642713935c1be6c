"""From a deployment to the folder of files that runs it."""

import os
import re
from pathlib import Path
from typing import Literal

from deploy.backends.backend import DEPLOYMENT_FILE
from deploy.processes import config_files, fleet
from deploy.targets import compose, kubernetes, shell
from deploy.targets.image import image_files
from deploy.targets.machines import spanning_groups
from deploy.targets.options import TargetOptions
from splitserve.config.deployment import Deployment
from splitserve.config.layout import MAX_WORKERS
from splitserve.config.worker_shape import gpus_per_machine
from splitserve.errors import BadInput
from splitserve.files import read_json, write_atomically

Target = Literal["shell", "compose", "kubernetes"]

# What an earlier deployment may have left, and what would be wrong beside a later one.
_OUTDATED = (shell.FILE, compose.FILE, kubernetes.FILE, "user.conf")
_HOST = re.compile(r"\w[\w.-]*|([0-9a-f]*:){2,}[0-9a-f.]*", re.ASCII | re.IGNORECASE)


def on_target(deployment: Deployment, target: Target) -> Deployment:
    """The deployment as the target runs it. What the target cannot run is refused."""
    network = deployment.network
    if not _HOST.fullmatch(network.host):
        raise BadInput(f"--host {network.host!r}: give an address or a name, and no port")
    if target == "kubernetes":
        return kubernetes.on_kubernetes(deployment)
    if network.port == 0:
        raise BadInput("--port 0: clients must know the port, so give one")
    if spanning := spanning_groups(deployment):
        raise BadInput(
            f"--target {target} runs on one machine, and a worker of {spanning[0].pool} spans "
            f"several, of {gpus_per_machine(deployment.device)} {deployment.device} each: "
            "use --target kubernetes"
        )
    if (count := sum(pool.count for pool in fleet(deployment).pools)) > MAX_WORKERS:
        raise BadInput(
            f"--replicas {deployment.replicas} makes {count} workers, and --target {target} "
            f"starts at most {MAX_WORKERS}: use --target kubernetes"
        )
    return deployment


def target_files(
    deployment: Deployment, target: Target, options: TargetOptions
) -> dict[str, str | bytes]:
    """By name. `deployment` comes from `on_target`; an emulated one's checkpoint is a folder."""
    if target == "shell":
        files = shell.shell_files(deployment)
    elif target == "compose":
        files = compose.compose_files(deployment, options)
    else:
        files = kubernetes.kubernetes_files(deployment, options)
    return {**files, **image_files(deployment)}


def write_files(folder: Path, files: dict[str, str | bytes]) -> None:
    """Replace an earlier deployment in the folder, but no file that we did not write."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise BadInput(f"--out {folder} is not a folder")
    if (earlier := _config_files_in(folder)) is not None:
        for name in {*_OUTDATED, *earlier} - set(files):
            if (folder / name).is_file():
                (folder / name).replace(folder / f"{name}.old")
    elif taken := [name for name in files if os.path.lexists(folder / name)]:
        raise BadInput(f"--out {folder} already has {taken[0]}: give another folder")
    # That file marks the folder as ours, so that a run which was cut short can be repeated.
    for name in sorted(files, key=lambda name: name != DEPLOYMENT_FILE):
        path, content = folder / name, files[name]
        content = content.encode() if isinstance(content, str) else content
        # An unchanged file keeps its date and its inode, which running containers have mounted.
        if not (path.is_file() and path.read_bytes() == content):
            write_atomically(path, content)
        if name == shell.FILE:
            path.chmod(0o755)


def _config_files_in(folder: Path) -> list[str] | None:
    """Those of the deployment that we wrote there, if we did."""
    try:
        return list(config_files(read_json(folder / DEPLOYMENT_FILE, Deployment)))
    except BadInput:
        return None
