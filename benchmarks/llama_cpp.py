"""Finding the peer, llama.cpp, which is no part of this project and which you install yourself."""

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

KINDS = ("f16", "q8_0")


def program(name: str) -> str:
    found = shutil.which(name, path=os.environ.get("LLAMA_CPP_BIN"))
    if not found:
        _skip(f"{name} is missing: put a native build of llama.cpp on PATH or in LLAMA_CPP_BIN")
    return found


def model(kind: str) -> str:
    folder = os.environ.get("LLAMA_CPP_MODELS")
    found = sorted(Path(folder).glob(f"*-{kind}.gguf")) if folder else []
    if len(found) != 1:
        _skip(f"LLAMA_CPP_MODELS must name a folder with one *-{kind}.gguf, of the default model")
    return str(found[0])


def _skip(reason: str) -> NoReturn:
    """Succeeds, so that the benchmarks after this one still run."""
    print(f"skipped, and its recorded figures left as they were: {reason}", file=sys.stderr)
    sys.exit(0)
