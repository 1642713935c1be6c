"""Finding the peer, llama.cpp, which is no part of this project: build_llama_cpp.sh builds it."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.instructions import held_to_avx2, instruction_set
from benchmarks.table import skip
from splitserve.files import cache_dir
from splitserve.hub import locate


class Build(NamedTuple):
    name: str  # "native" or "avx2"
    folder: Path

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of weights. AVX2 has no instructions for bf16, but this CPU may."""
        return ("f16", "q8_0") if instruction_set() == "AVX2" else ("f16", "q8_0", "bf16")

    def program(self, name: str) -> str:
        return _existing(self.folder / self.name / name)

    def model(self, model: str, kind: str) -> str:
        """The GGUF file is written when it is first needed."""
        path = self.folder / f"{Path(model).name}-{kind}.gguf"
        if not path.is_file():
            script, partial = (
                self.folder / "source/convert_hf_to_gguf.py",
                path.with_suffix(".part"),
            )
            command = [sys.executable, _existing(script), str(locate(model, with_weights=True))]
            command += ["--outtype", kind, "--outfile", str(partial)]
            variables = os.environ | {"PYTHONPATH": str(self.folder / "converter")}
            subprocess.run(command, env=variables, check=True)
            partial.rename(path)
        return str(path)


def chosen_build(description: str) -> Build:
    """The one with the kernels' instructions, which the command line may restrict."""
    folder = Path(os.environ.get("LLAMA_CPP_DIR") or cache_dir() / "llama.cpp")
    return Build("avx2" if held_to_avx2(description) else "native", folder)


def _existing(path: Path) -> str:
    if not path.is_file():
        skip(f"{path} is missing: run benchmarks/build_llama_cpp.sh, or set LLAMA_CPP_DIR")
    return str(path)
