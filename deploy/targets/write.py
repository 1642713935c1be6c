"""From a deployment to the folder of files that runs it."""

import os
import re
from pathlib import Path
from typing import Literal

import msgspec

from deploy.backends.trtllm import engine_file_name
from deploy.targets import compose, kubernetes, shell
from deploy.targets.image import image_files
from deploy.targets.processes import DEPLOYMENT_FILE
from splitserve.config.deployment import Deployment
from splitserve.errors import BadInput
from splitserve.files import read_json, write_atomically

Target = Literal["shell", "compose", "kubernetes"]

# What an earlier deployment may have left, and what would be wrong beside a later one.
_OUTDATED = (shell.FILE, compose.FILE, kubernetes.FILE, "user.conf")
_HOST = re.compile(r"\w[\w.-]*|([0-9a-f]*:){2,}[0-9a-f.]*", re.ASCII | re.IGNORECASE)


def on_target(deployment: Deployment, target: Target) -> Deployment:
    network = deployment.network
    if not _HOST.fullmatch(network.host):
        raise BadInput(f"--host {network.host!r}: give an address or a name, and no port")
    if target == "kubernetes":
        network = kubernetes.on_kubernetes(network)
    elif network.port == 0:
        raise BadInput("--port 0: clients must know the port, so give one")
    return msgspec.structs.replace(deployment, network=network)


def target_files(deployment: Deployment, target: Target, image: str) -> dict[str, str | bytes]:
    """By name. `deployment` comes from `on_target`; an emulated one's checkpoint is a folder."""
    if target == "shell":
        files = shell.shell_files(deployment)
    elif target == "compose":
        files = compose.compose_files(deployment, image)
    else:
        files = kubernetes.kubernetes_files(deployment, image)
    return {**files, **image_files(deployment)}


def write_files(folder: Path, files: dict[str, str | bytes]) -> None:
    """Replace an earlier deployment in the folder, but no file that we did not write."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise BadInput(f"--out {folder} is not a folder")
    if earlier := _deployment_in(folder):
        for name in {*_OUTDATED, *map(engine_file_name, earlier.groups)} - set(files):
            if (folder / name).is_file():
                (folder / name).replace(folder / f"{name}.old")
    elif taken := [name for name in files if os.path.lexists(folder / name)]:
        raise BadInput(f"--out {folder} already has {taken[0]}: give another folder")
    # That file marks the folder as ours, so that a run which was cut short can be repeated.
    for name in sorted(files, key=lambda name: name != DEPLOYMENT_FILE):
        write_atomically(folder / name, files[name])
        if name == shell.FILE:
            (folder / name).chmod(0o755)


def _deployment_in(folder: Path) -> Deployment | None:
    try:
        return read_json(folder / DEPLOYMENT_FILE, Deployment)
    except BadInput:
        return None
