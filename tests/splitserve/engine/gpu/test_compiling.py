"""Every kernel compiles in bf16 for real GPUs, with the arguments that a step gives it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {"add_and_norm", "rotate_and_store", "attend", "merge", "swiglu", "sample"}


@pytest.mark.parametrize(
    ("architecture", "capability", "shared_bytes"),
    [("LlamaForCausalLM", 90, 227 * 1024), ("Qwen3ForCausalLM", 120, 99 * 1024)],
    ids=["sm_90", "sm_120-with-head-norms-and-windows"],
)
def test_kernels_compile_within_the_gpu_s_shared_memory(architecture, capability, shared_bytes):
    module = "tests.splitserve.engine.gpu.compile_for"
    output = subprocess.check_output(
        [sys.executable, "-m", module, architecture, str(capability), str(shared_bytes)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[4],
    )
    names, cubin_bytes, needed_bytes = zip(*json.loads(output), strict=True)
    assert set(names) == KERNELS
    assert min(cubin_bytes) > 0
    assert 0 < max(needed_bytes) <= shared_bytes
