"""What Compose and Kubernetes share: the checkpoint inside a container, and YAML."""

from pathlib import Path
from typing import Any

import msgspec
import yaml

from deploy.targets.image import EMULATED_MODEL_DIR
from splitserve.config.deployment import Deployment
from splitserve.errors import BadInput

CONFIG_DIR = "/etc/splitserve"
MODEL_DIR = "/model"
# Enough for a drain, and for a TensorRT-LLM prefill worker to see its transfers out.
GRACE_S = 60


def in_container(deployment: Deployment) -> tuple[Deployment, str | None]:
    """The deployment as a container sees it, and the host's folder to mount at `MODEL_DIR`."""
    deployment = msgspec.structs.replace(deployment, worker_python=None)
    if deployment.backend == "emulated":
        return msgspec.structs.replace(deployment, checkpoint=EMULATED_MODEL_DIR), None
    folder = Path(deployment.checkpoint)
    if not folder.is_absolute():  # a hub id, which each container downloads
        return deployment, None
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.is_symlink() and (path.readlink().is_absolute() or ".." in path.readlink().parts):
            raise BadInput(
                f"{path} links out of its folder, where a container cannot follow: give "
                "--checkpoint a hub id, or a folder filled by `hf download --local-dir`"
            )
    return msgspec.structs.replace(deployment, checkpoint=MODEL_DIR), str(folder)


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
