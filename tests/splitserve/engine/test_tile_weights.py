"""AMX's 12-bit packing of bf16 weights loses nothing, however the weights are spread."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from splitserve.engine.checkpoint import open_checkpoint
from splitserve.engine.cpu.runner import CpuRunner
from splitserve.engine.cpu.target import may_use_tiles
from tests.splitserve.engine.checkpoints import (
    SHAPES,
    logits_after,
    random_tokens,
    write_checkpoint,
)


@pytest.mark.skipif(not may_use_tiles(), reason="needs a CPU with AMX")
@pytest.mark.parametrize("num_threads", [1, 3])
def test_weights_of_rare_magnitudes_are_kept(tmp_path, num_threads):
    folder = write_checkpoint(tmp_path, **SHAPES["grouped-bf16"])
    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        if tensors[name].dim() == 2:
            # The codes go to tiny weights, so each that matters is one of the corrections.
            powers = torch.randint(10, 26, tensors[name].shape)
            powers[torch.rand(powers.shape) < 0.1] = 0
            tensors[name] = (tensors[name] * 2.0**-powers).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    tiles, vectors = (
        CpuRunner(open_checkpoint(folder), 4, 16, num_threads=num_threads, amx=amx)
        for amx in (True, False)
    )
    found, expected = (
        logits_after(runner, random_tokens(40), [1, 39, 40], [0, 1, 2])
        for runner in (tiles, vectors)
    )
    assert found.tobytes() != expected.tobytes(), "both ran the same kernels"
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())
