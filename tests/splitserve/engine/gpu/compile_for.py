"""Compile the kernels that a step launches, for a GPU that is not here, and print their needs."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget

from benchmarks.gpu_check.models import BLOCK_SIZE, LLAMA_8B
from splitserve.engine.architecture import tensor_shapes
from splitserve.engine.gpu.batch import lay_out, pack, unpack
from splitserve.engine.gpu.ops import TritonOps, sample
from splitserve.engine.gpu.tiles import GpuLimits, tiling_for
from splitserve.engine.model import Model
from splitserve.engine.runner import Chunk, Sampling


def compile_step(config, capability, shared_bytes):
    needs = []
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            needs.append((compiled.name, len(compiled.asm["cubin"]), compiled.metadata.shared))

        return launch

    triton.JITFunction.__getitem__ = compile_only
    shapes = dict(tensor_shapes(config, with_head=False))

    def read(name):
        return torch.empty(shapes[name], dtype=torch.bfloat16, device="meta")

    model = Model(config, read, is_tied=True, digest="")
    tiling = tiling_for(config, torch.bfloat16, GpuLimits(132, shared_bytes))
    lists = lay_out([Chunk([0] * n, 0, [0], Sampling()) for n in (1, 2)], BLOCK_SIZE, tiling)
    batch = unpack(pack(lists).to("meta"), lists)
    ops = TritonOps(model, model.new_pool(1, BLOCK_SIZE), tiling, batch)
    hidden = model.forward(ops, batch.token_ids, batch.sampled_rows)
    sample(ops.linear(hidden, model.head), batch.options)
    return needs


if __name__ == "__main__":
    architecture, *numbers = sys.argv[1:]
    config = replace(
        LLAMA_8B, architectures=(architecture,), num_hidden_layers=1, sliding_window=4096
    )
    print(json.dumps(compile_step(config, *map(int, numbers))))
