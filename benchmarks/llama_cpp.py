"""Finding the peer, llama.cpp, which is no part of this project: build_llama_cpp.sh builds it."""

import argparse
import os
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

from splitserve.engine.cpu.target import FEATURES
from splitserve.files import cache_dir

_ONLY_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}


class Build(NamedTuple):
    name: str  # "native" or "avx2"
    folder: Path

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of weights. AVX2 has no instructions for bf16, but this CPU may."""
        return ("f16", "q8_0", "bf16") if self.name == "native" else ("f16", "q8_0")

    def program(self, name: str) -> str:
        return _existing(self.folder / self.name / name)

    def model(self, kind: str) -> str:
        return _existing(self.folder / f"{kind}.gguf")

    def section(self, benchmark: str) -> str:
        return benchmark if self.name == "native" else f"{benchmark} --avx2"


def chosen_build(description: str) -> Build:
    """Read the command line. With `--avx2` this process starts again, its kernels held to AVX2."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    only_avx2 = parser.parse_args().avx2
    if only_avx2 and "+avx2" not in FEATURES.split(","):
        _skip("this CPU has no AVX2")
    if only_avx2 and not _ONLY_AVX2.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | _ONLY_AVX2)
    folder = Path(os.environ.get("LLAMA_CPP_DIR") or cache_dir() / "llama.cpp")
    return Build("avx2" if only_avx2 else "native", folder)


def instruction_set() -> str:
    """Of the kernels, and so of the build that `chosen_build` pairs them with."""
    features = FEATURES.split(",")
    return "AVX-512" if "+avx512f" in features else "AVX2" if "+avx2" in features else "native"


def _existing(path: Path) -> str:
    if not path.is_file():
        _skip(f"{path} is missing: run benchmarks/build_llama_cpp.sh, or set LLAMA_CPP_DIR")
    return str(path)


def _skip(reason: str) -> NoReturn:
    """Succeeds, so that the benchmarks after this one still run."""
    print(f"skipped, and its recorded figures left as they were: {reason}", file=sys.stderr)
    sys.exit(0)
