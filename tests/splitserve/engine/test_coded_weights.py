"""The 12-bit packing of bf16 weights loses nothing, however the weights are spread."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from splitserve.engine.checkpoint import open_checkpoint
from splitserve.engine.cpu import weights
from splitserve.engine.cpu.records import Format, Op
from splitserve.engine.cpu.runner import CpuRunner
from splitserve.engine.cpu.target import LOOKS_UP_BYTES, may_use_tiles
from tests.splitserve.engine.checkpoints import (
    SHAPES,
    logits_after,
    random_tokens,
    write_checkpoint,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("rare"), **SHAPES["grouped-bf16"])
    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        if tensors[name].dim() == 2:
            # The codes go to tiny weights, so each that matters is one of the corrections.
            powers = torch.randint(10, 26, tensors[name].shape)
            powers[torch.rand(powers.shape) < 0.1] = 0
            tensors[name] = (tensors[name] * 2.0**-powers).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.skipif(not LOOKS_UP_BYTES, reason="needs a CPU with AVX2")
@pytest.mark.parametrize("num_threads", [1, 3])
def test_vectors_give_the_plain_weights_logits_in_tiles_of_any_height(
    folder, num_threads, monkeypatch
):
    def logits(stored):
        runner = CpuRunner(open_checkpoint(folder), 9, 16, num_threads=num_threads, amx=False)
        assert Op(*runner._program.ops[-1]).format == stored
        ends = np.cumsum([*range(1, 14), 40]).tolist()
        return logits_after(runner, random_tokens(ends[-1]), ends, list(range(9))).tobytes()

    coded = logits(Format.CODED_BF16)
    monkeypatch.setattr(weights, "LOOKS_UP_BYTES", False)
    assert coded == logits(Format.BF16)


@pytest.mark.skipif(not LOOKS_UP_BYTES, reason="needs a CPU with AVX2")
def test_a_panel_larger_than_attentions_scratch_gives_the_logits_of_single_tokens(tmp_path):
    folder = write_checkpoint(tmp_path, **SHAPES["grouped-bf16"], intermediate_size=20_000)
    runner = CpuRunner(open_checkpoint(folder), 4, 16, num_threads=3, amx=False)
    tokens, blocks = random_tokens(55), [0, 1, 2, 3]
    together = logits_after(runner, tokens, [55], blocks)[-1]
    singly = logits_after(runner, tokens, list(range(1, 56)), blocks)[-1]
    assert together.tobytes() == singly.tobytes()


@pytest.mark.skipif(not may_use_tiles(), reason="needs a CPU with AMX")
@pytest.mark.parametrize("num_threads", [1, 3])
def test_amx_keeps_weights_of_rare_magnitudes(folder, num_threads):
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
