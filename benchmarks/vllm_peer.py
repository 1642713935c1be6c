"""Finding the peer vLLM, which `make vllm-env` installs, and the settings of every run of it."""

import ctypes.util
import os
import subprocess
from pathlib import Path

from benchmarks.instructions import instruction_set
from benchmarks.table import skip
from splitserve.files import cache_dir
from splitserve.hub import locate

# With AVX2 alone, torch multiplies bf16 a sixth as fast as fp32, so the checkpoint is widened.
DTYPE = "float32" if instruction_set() == "AVX2" else "bfloat16"
KINDS = ("fp32" if DTYPE == "float32" else "bf16", "int8")  # of weights and of activations
_FOLDER = Path(__file__).parent


def python() -> str:
    path = os.environ.get("SPLITSERVE_TEST_VLLM") or str(_FOLDER.parent / ".venv-vllm/bin/python")
    if not Path(path).is_file():
        skip(f"{path} is missing: run `make vllm-env`, or set SPLITSERVE_TEST_VLLM to its Python")
    return path


def model(name: str, kind: str) -> str:
    """The int8 checkpoint is written when it is first needed."""
    source, target = locate(name, with_weights=True), cache_dir() / "vllm" / kind / name
    if kind != "int8":
        return str(source)
    if not (target / "model.safetensors").is_file():
        subprocess.run([python(), "-P", _FOLDER / "vllm_int8.py", source, target], check=True)
    return str(target)


def command(num_threads: int, *words: str) -> list[str]:
    """Run a module or script and its arguments, in the environment that makes vLLM fastest."""
    allocator = ctypes.util.find_library("tcmalloc_minimal")
    if not allocator:
        skip("vLLM's makers run it with tcmalloc: install libtcmalloc-minimal4")
    variables = {
        "LD_PRELOAD": f"{allocator}:{Path(python()).parent.parent / 'lib' / 'libiomp5.so'}",
        # What vLLM gives Intel's OpenMP when it binds the threads itself.
        "KMP_BLOCKTIME": 5,
        "KMP_TPAUSE": 0,
        "OMP_NUM_THREADS": num_threads,
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # it keeps the cores of whoever starts it
        # The scheduler runs the model itself, rather than spin while another process does.
        "VLLM_ENABLE_V1_MULTIPROCESSING": 0,
        "VLLM_CACHE_ROOT": cache_dir() / "vllm",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": 1,
        "HF_HUB_OFFLINE": 1,
        "PYTHONUNBUFFERED": 1,
    }
    return [
        "env",
        *(f"{name}={value}" for name, value in variables.items()),
        python(),
        "-P",
        str(_FOLDER / "vllm_launcher.py"),
        *words,
    ]
