"""The image of our own processes, built from the very source that wrote the deployment."""

import io
import re
import tarfile
from importlib import metadata, util
from pathlib import Path

from deploy.backends import BACKENDS, backend_of
from deploy.targets.machines import uses_gpus
from splitserve.config.deployment import Deployment

USER = "1000:0"  # that of NVIDIA's image, so that both can write the volumes that they share
CACHE_DIR = "/cache"
# The emulated backend's config and tokenizer: beside the Dockerfile, and in the image.
EMULATED_MODEL = "emulated-model"
EMULATED_MODEL_DIR = f"/opt/splitserve/{EMULATED_MODEL}"

_SOURCE = "splitserve-source.tar"
_PACKAGES = ("splitserve", "harness", "deploy", "router", "prefill", "decode")
_FOR_THE_HARNESS = {"aiconfigurator-core", "mlcommons-loadgen", "pyarrow", "rouge-score"}
_FOR_CUDA = {"torch"}
_TO_SIMULATE = {"llvmlite", "numba", "scipy"}
_TOKENIZER_AND_CONFIG = (".json", ".jinja", ".model", ".txt")

_BASE = """\
# splitserve's own processes, for the deployment in this folder. It holds no secret.
FROM python:3.12-slim
"""
_COMPILER = """\
# Triton compiles a small C module when it is first used.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \\
    && rm -rf /var/lib/apt/lists/*
"""
_INSTALLATION = f"""\
COPY requirements.txt /opt/splitserve/
RUN pip install --no-cache-dir -r /opt/splitserve/requirements.txt \\
    && install -d -o 1000 -g 0 -m 775 {CACHE_DIR}
ADD {_SOURCE} /opt/splitserve/
ENV PYTHONPATH=/opt/splitserve HOME={CACHE_DIR} XDG_CACHE_HOME={CACHE_DIR} OPENBLAS_NUM_THREADS=1
USER {USER}
"""


def default_image() -> str:
    return f"splitserve:{metadata.version('splitserve')}"


def image_files(deployment: Deployment, *, autoscales: bool) -> dict[str, str | bytes]:
    dockerfile = _BASE + (_COMPILER if _runs_on_gpus(deployment) else "") + _INSTALLATION
    files: dict[str, str | bytes] = {
        "Dockerfile": dockerfile,
        "requirements.txt": _requirements(
            _left_out(deployment) - (_TO_SIMULATE if autoscales else set())
        ),
        _SOURCE: _source_archive(),
    }
    if not backend_of(deployment).runs_model:
        files["Dockerfile"] = f"{dockerfile}COPY {EMULATED_MODEL} {EMULATED_MODEL_DIR}\n"
        for path in sorted(Path(deployment.checkpoint).iterdir()):
            if path.is_file() and path.suffix in _TOKENIZER_AND_CONFIG:
                files[f"{EMULATED_MODEL}/{path.name}"] = path.read_bytes()
    return files


def _requirements(left_out: set[str]) -> str:
    """Our dependencies at their pins, or else as installed here. splitserve is on no index."""
    required = (line for line in metadata.requires("splitserve") or () if "extra ==" not in line)
    pins = re.findall(r"^([\w.-]+)(?:==([\w.]+))?", "\n".join(required), re.MULTILINE)
    return "".join(
        f"{name}=={pin or metadata.version(name).partition('+')[0]}\n"
        for name, pin in pins
        if name not in left_out
    )


def _left_out(deployment: Deployment) -> set[str]:
    backend = backend_of(deployment)
    for_workers = {name for each in BACKENDS.values() for name in each.worker_requirements}
    unused = for_workers - backend.worker_requirements
    return _FOR_THE_HARNESS | unused | (set() if _runs_on_gpus(deployment) else _FOR_CUDA)


def _runs_on_gpus(deployment: Deployment) -> bool:
    """Whether our image does, as opposed to NVIDIA's."""
    return backend_of(deployment).image is None and uses_gpus(deployment)


def _source_archive() -> bytes:
    """The same bytes for the same source, so that Docker's cache holds."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for package in _PACKAGES:
            found = util.find_spec(package)
            assert found is not None and found.origin is not None
            folder = Path(found.origin).parent
            for path in sorted(folder.rglob("*")):
                name = path.relative_to(folder.parent)
                hidden = any(part.startswith((".", "__pycache__")) for part in name.parts)
                if path.is_file() and not hidden:
                    data = path.read_bytes()
                    entry = tarfile.TarInfo(str(name))
                    entry.size = len(data)
                    archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()
