"""Runs `dynamo.vllm` for a split on a CPU, less two habits that no setting turns off.

This is a script for vLLM's own Python, and lies beside the deployment's files.
"""

import os
import runpy
from importlib import import_module
from typing import Any

_PROGRESS_DELAY_US = 100_000  # the longest sleep: a peer's message wakes the thread at once


def _keep_to_own_cores() -> None:
    """vLLM's NIXL connector moves the thread that runs the model to the last core of each NUMA
    node that it finds, where all workers then take turns."""
    import_module("vllm.platforms.cpu").CpuPlatform.discover_numa_topology = list


def _let_nixl_sleep() -> None:
    """NIXL's Python wrapper has its progress thread poll without a pause, on the worker's core."""
    os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "1024")  # as vLLM does before this import
    bindings: Any = import_module("nixl._bindings")
    make_agent = bindings.nixlAgent

    def make_sleeping_agent(name: str, config: Any) -> Any:
        config.pthrDelay = _PROGRESS_DELAY_US
        return make_agent(name, config)

    bindings.nixlAgent = make_sleeping_agent


if __name__ == "__main__":
    runpy.run_module("dynamo.vllm", run_name="__main__")
elif __name__ == "__mp_main__":  # in the engine's process, which `multiprocessing` spawns
    _keep_to_own_cores()
    _let_nixl_sleep()
