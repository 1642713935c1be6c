"""`--avx2`, which holds a benchmark and its peer to the same instructions on a wider CPU."""

import argparse
import os
import sys

from benchmarks.table import skip
from splitserve.engine.cpu.target import FEATURES, may_use_tiles

_ONLY_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def held_to_avx2(description: str) -> bool:
    """Read the command line. With `--avx2` on a wider CPU, this process starts again, held."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    if not parser.parse_args().avx2:
        return False
    if "+avx2" not in FEATURES.split(","):
        skip("this CPU has no AVX2")
    is_held = _ONLY_AVX2.items() <= os.environ.items()
    if not is_held and instruction_set() != "AVX2":
        os.execve(sys.executable, sys.orig_argv, os.environ | _ONLY_AVX2)
    return is_held


def section(benchmark: str) -> str:
    """AVX2 keeps a table of its own, whether it is forced or all that the CPU has."""
    return f"{benchmark} --avx2" if instruction_set() == "AVX2" else benchmark


def instruction_set() -> str:
    """Of the kernels."""
    if may_use_tiles():
        return "AMX"
    features = FEATURES.split(",")
    return "AVX-512" if "+avx512f" in features else "AVX2" if "+avx2" in features else "native"
