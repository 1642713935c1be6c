"""The image of our own processes, built from the very source that wrote the deployment."""

import io
import re
import tarfile
from importlib import metadata, util
from pathlib import Path

from splitserve.config.deployment import Deployment

USER = "1000:0"  # that of NVIDIA's image, so that both can write the volumes that they share
CACHE_DIR = "/cache"
# The emulated backend's config and tokenizer: beside the Dockerfile, and in the image.
EMULATED_MODEL = "emulated-model"
EMULATED_MODEL_DIR = f"/opt/splitserve/{EMULATED_MODEL}"

_SOURCE = "splitserve-source.tar"
_PACKAGES = ("splitserve", "harness", "deploy", "router", "prefill", "decode")
_FOR_THE_HARNESS = {"aiconfigurator-core", "mlcommons-loadgen", "pyarrow", "rouge-score"}
_FOR_OUR_WORKERS = {"nixl-cu12"}
_FOR_OUR_ENGINE = {"llvmlite", "numba", "safetensors", "scipy"}
_FOR_CUDA = {"torch"}
_DESCRIPTIONS = (".json", ".jinja", ".model", ".txt")  # a checkpoint but for its weights

_DOCKERFILE = f"""\
# splitserve's own processes, for the deployment in this folder. It holds no secret.
FROM python:3.12-slim
COPY requirements.txt /opt/splitserve/
RUN pip install --no-cache-dir -r /opt/splitserve/requirements.txt \\
    && install -d -o 1000 -g 0 -m 775 {CACHE_DIR}
ADD {_SOURCE} /opt/splitserve/
ENV PYTHONPATH=/opt/splitserve HOME={CACHE_DIR} XDG_CACHE_HOME={CACHE_DIR} OPENBLAS_NUM_THREADS=1
USER {USER}
"""


def default_image() -> str:
    return f"splitserve:{metadata.version('splitserve')}"


def image_files(deployment: Deployment) -> dict[str, str | bytes]:
    files: dict[str, str | bytes] = {
        "Dockerfile": _DOCKERFILE,
        "requirements.txt": _requirements(deployment),
        _SOURCE: _source_archive(),
    }
    if deployment.backend == "emulated":
        files["Dockerfile"] = f"{_DOCKERFILE}COPY {EMULATED_MODEL} {EMULATED_MODEL_DIR}\n"
        for path in sorted(Path(deployment.checkpoint).iterdir()):
            if path.is_file() and path.suffix in _DESCRIPTIONS:
                files[f"{EMULATED_MODEL}/{path.name}"] = path.read_bytes()
    return files


def _requirements(deployment: Deployment) -> str:
    """Our dependencies at the versions installed here. splitserve itself is on no index."""
    required = (line for line in metadata.requires("splitserve") or () if "extra ==" not in line)
    names = [re.split(r"[^\w.-]", line, maxsplit=1)[0] for line in required]
    return "".join(
        f"{name}=={metadata.version(name).partition('+')[0]}\n"
        for name in names
        if name not in _left_out(deployment)
    )


def _left_out(deployment: Deployment) -> set[str]:
    if deployment.backend == "trtllm":
        return _FOR_THE_HARNESS | _FOR_CUDA | _FOR_OUR_ENGINE | _FOR_OUR_WORKERS
    if deployment.backend == "emulated":
        return _FOR_THE_HARNESS | _FOR_CUDA | _FOR_OUR_ENGINE
    return _FOR_THE_HARNESS | (_FOR_CUDA if deployment.device == "cpu" else set())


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
