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
    """Read the command line. With `--avx2` this process starts again, in that environment."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    if not parser.parse_args().avx2:
        return False
    if "+avx2" not in FEATURES.split(","):
        skip("this CPU has no AVX2")
    if not _ONLY_AVX2.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | _ONLY_AVX2)
    return True


def instruction_set() -> str:
    """Of the kernels."""
    if may_use_tiles():
        return "AMX"
    features = FEATURES.split(",")
    return "AVX-512" if "+avx512f" in features else "AVX2" if "+avx2" in features else "native"
