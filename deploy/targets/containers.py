"""What Compose and Kubernetes share: paths inside a container, health checks, and YAML."""

from pathlib import Path
from typing import Any

import msgspec
import yaml

from deploy.backends import backend_of
from deploy.processes import Process
from deploy.targets.download import download_arguments, with_folder
from deploy.targets.image import CACHE_DIR, EMULATED_MODEL_DIR
from splitserve.config.deployment import Deployment
from splitserve.errors import BadInput

CONFIG_DIR = "/etc/splitserve"
MODEL_DIR, _DRAFT_DIR = "/model", "/draft-model"
HUB_HOME = f"{CACHE_DIR}/huggingface"
STARTUP_S = 7200  # for a worker to load and compile: the allowance of Dynamo's operator

# After the drain, NVIDIA's workers take up to 30 s to finish transfers and 30 s to clean up.
_AFTER_DRAIN_S = 60
# It goes around any proxy that Docker's settings name, which would otherwise be sent the key.
_GET_WITH_KEY = (
    "import sys, urllib.request as web; from splitserve.runtime.api_key import api_keys; "
    "key = {'Authorization': 'Bearer ' + key for key in api_keys()[:1]}; "
    "web.build_opener(web.ProxyHandler({})).open(web.Request(sys.argv[1], None, key), None, 4)"
)


def grace_period_s(deployment: Deployment) -> int:
    """From SIGTERM to SIGKILL."""
    return round(deployment.deadlines.drain_s) + _AFTER_DRAIN_S


def frontend_check(port: int, path: str, host: str = "127.0.0.1") -> list[str]:
    """A command that succeeds if the route does, with a key if the container has any."""
    address = f"[{host}]" if ":" in host else host
    return ["python3", "-c", _GET_WITH_KEY, f"http://{address}:{port}{path}"]


def downloads(deployment: Deployment) -> bool:
    """Whether the checkpoint is a hub id. A folder's path is absolute by now."""
    return backend_of(deployment).runs_model and not Path(deployment.checkpoint).is_absolute()


def download_process(deployment: Deployment) -> Process:
    arguments = download_arguments(deployment.checkpoint, CONFIG_DIR, _link(deployment))
    return Process(name="download", arguments=arguments)


def arguments_in_container(deployment: Deployment, process: Process) -> list[str]:
    link = _link(deployment)
    words = with_folder(process.arguments, link) if link else process.arguments
    return [literal(word) for word in words]


def _link(deployment: Deployment) -> str | None:
    """To the download, whose own folder is named by a commit that is not yet known."""
    return f"{CACHE_DIR}/checkpoints/{deployment.checkpoint}" if downloads(deployment) else None


def in_container(deployment: Deployment) -> tuple[Deployment, dict[str, str]]:
    """The deployment as a container sees it, and the host's folders by where they are mounted."""
    deployment = msgspec.structs.replace(deployment, worker_python=None)
    if not backend_of(deployment).runs_model:
        return msgspec.structs.replace(deployment, checkpoint=EMULATED_MODEL_DIR), {}
    folders = {}
    for key, mount in (("checkpoint", MODEL_DIR), ("draft_model", _DRAFT_DIR)):
        if (folder := Path(getattr(deployment, key) or "")).is_absolute():
            _check_links(folder, key)
            folders[mount] = str(folder)
            deployment = msgspec.structs.replace(deployment, **{key: mount})
    return deployment, folders


def _check_links(folder: Path, key: str) -> None:
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.is_symlink() and (path.readlink().is_absolute() or ".." in path.readlink().parts):
            raise BadInput(
                f"{path} links out of its folder, where a container cannot follow: give "
                f"--{key.replace('_', '-')} a hub id, or a folder filled by "
                "`hf download --local-dir`"
            )


def literal(text: str) -> str:
    """Compose expands `$NAME` and Kubernetes `$(NAME)`. Both read `$$` as a dollar sign."""
    return text.replace("$", "$$")


def to_yaml(heading: str, *documents: dict[str, Any]) -> str:
    comment = "".join(f"# {line}\n" for line in heading.splitlines())
    return comment + yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True  # so that one service can be edited without changing another

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML leaves `y` and `1e3` bare, which Go's parsers read as a boolean and a number.
        bare = len(text) > 1 and (text[0].isalpha() or text[0] == "/")
        style = "|" if "\n" in text else None if bare else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
