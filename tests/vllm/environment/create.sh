#!/usr/bin/env bash
# Create a virtual environment in which `python -m dynamo.vllm` runs on a CPU.
# Usage: create.sh PYTHON FOLDER
set -euo pipefail
here="$(cd "$(dirname "$0")" && pwd)"
"$1" -m venv "$2"
python="$2/bin/python"
install() { "$python" -m pip install --quiet --no-compile "$@"; }
packages="$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"

install torch==2.13.0
# The wheel and ai-dynamo ask for more than text on a CPU needs, so we list their dependencies.
install --no-deps --requirement "$here/requirements.txt"
install --no-deps --requirement "$here/wheel.txt"
# For tests/sglang, and so apart from what vLLM's workers can import.
install --no-deps --upgrade --target "$2/sglang" sglang==0.5.21 orjson==3.13.0 gguf==0.19.0

# `dynamo.vllm` imports one function for images, whose module needs torchvision. PyPI's
# torchvision does not load beside a CPU build of torch, and no test sends an image.
images=transformers.models.qwen2_vl.image_processing_qwen2_vl
echo "import sys, types; m = sys.modules['$images'] = types.ModuleType('$images'); m.smart_resize = None" \
  > "$packages/without_torchvision.pth"

# `vllm serve` looks up its own version under the name `vllm`.
mkdir -p "$packages/vllm-0.31.0+cpu.dist-info"
printf 'Metadata-Version: 2.1\nName: vllm\nVersion: 0.31.0+cpu\n' \
  > "$packages/vllm-0.31.0+cpu.dist-info/METADATA"

# This checks the environment, and stores the bytecode that every process of a worker would
# otherwise compile again.
env -u PYTHONDONTWRITEBYTECODE "$python" -c 'import dynamo.vllm.main, vllm.v1.engine.core
import vllm.v1.worker.cpu_worker, vllm.model_executor.models.llama'
