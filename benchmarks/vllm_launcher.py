"""Run by vLLM's Python: `vllm_launcher.py MODULE_OR_SCRIPT ARGUMENT...`, with a mended start.

On a CPU, vLLM 0.31 loads its compiled model, calls a method that only its GPU compiler's models
have, and on that error spends minutes compiling the same model again. Its spawned processes import
this file too.
"""

import runpy
import sys
from typing import Any

import torch

_load = torch.compiler.load_compiled_function


def _load_finalized(*args: Any, **kwargs: Any) -> Any:
    loaded = _load(*args, **kwargs)
    loaded._artifacts.compiled_fn.finalize_loading = lambda config: None
    return loaded


torch.compiler.load_compiled_function = _load_finalized

if __name__ == "__main__":
    del sys.argv[0]
    run = runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module
    run(sys.argv[0], run_name="__main__")
