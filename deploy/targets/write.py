"""From a deployment to the folder of files that runs it."""

import re
from pathlib import Path
from typing import Literal

from deploy.backends.backend import DEPLOYMENT_FILE
from deploy.processes import config_files, fleet
from deploy.targets import compose, kubernetes, shell
from deploy.targets.alerts import alert_files
from deploy.targets.dashboard import dashboard_files
from deploy.targets.image import image_files
from deploy.targets.machines import spanning_groups
from deploy.targets.options import TargetOptions
from splitserve.config.deployment import Deployment
from splitserve.config.layout import MAX_WORKERS
from splitserve.config.worker_shape import gpus_per_machine
from splitserve.errors import BadInput
from splitserve.files import read_json
from splitserve.output_folder import OutputFolder

Target = Literal["shell", "compose", "kubernetes"]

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
        device = deployment.device_of(spanning[0])
        raise BadInput(
            f"--target {target} runs on one machine, and a worker of {spanning[0].pool} spans "
            f"several, of {gpus_per_machine(device)} {device} each: use --target kubernetes"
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
    if deployment.router == "splitserve":  # the stock router keeps none of their metrics
        files = {**files, **alert_files(), **dashboard_files()}
    return {**files, **image_files(deployment, autoscales=bool(options.autoscaling))}


def write_files(folder: Path, files: dict[str, str | bytes]) -> None:
    """Replace an earlier deployment, whose other files would be wrong beside this one."""
    out = OutputFolder(folder, "deploy")
    adopt = out.predates_record(DEPLOYMENT_FILE, _usual_files)
    earlier = {*out.written(), *(_usual_files(folder / DEPLOYMENT_FILE) if adopt else ())}
    out.check(sorted({*files, *earlier}), adopt=adopt)
    for name in sorted(earlier - set(files)):
        out.remove(name)
    for name, content in files.items():
        out.write(name, content)
    if shell.FILE in files:
        (folder / shell.FILE).chmod(0o755)


def _usual_files(deployment_file: Path) -> list[str]:
    """What may have been written with it, where there is no record."""
    configs = config_files(read_json(deployment_file, Deployment))
    return [shell.FILE, compose.FILE, kubernetes.FILE, "user.conf", *configs]
