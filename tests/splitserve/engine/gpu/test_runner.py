"""The Triton kernels against the torch path: on a GPU if there is one, else interpreted."""

import numpy as np
import pytest
import torch

from splitserve.engine.checkpoint import open_checkpoint
from splitserve.engine.gpu.runner import GpuRunner
from splitserve.engine.model import load_model
from splitserve.engine.runner import Chunk, Sampling
from splitserve.engine.torch_runner import TorchRunner
from tests.splitserve.engine.checkpoints import GREEDY, random_tokens

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
TOKENS = random_tokens(80)


def runners(folder, dtype, block_size):
    """The kernels in `dtype` and their reference in fp32. Unwritten slots hold NaN."""
    model = load_model(open_checkpoint(folder), DEVICE, dtype)
    ours = GpuRunner(model, 64, block_size, max_batch_size=4)
    reference = TorchRunner(model, 64, block_size, torch.float32)
    for runner in (ours, reference):
        runner.pool.fill_(torch.nan)
    return ours, reference


@pytest.mark.parametrize(
    ("name", "dtype", "block_size"),
    [
        ("grouped-bf16", torch.float32, 5),
        ("tied-fp16", torch.float16, 32),
        ("sharded-llama3-fp32", torch.float32, 16),
        ("qwen2", torch.float32, 16),
        ("qwen3", torch.float32, 8),
        ("mistral", torch.float32, 16),
    ],
)
def test_ragged_batches_chunked_prompts_and_shared_blocks_equal_the_reference(
    checkpoint_named, name, dtype, block_size
):
    ours, reference = runners(checkpoint_named(name), dtype, block_size)
    long, other, short = np.random.default_rng(0).permutation(48).reshape(3, -1).tolist()
    sharing = [long[0], *other]
    # The interpreter is slow, so the reference computes the start of the long prompt for both.
    reference.run([Chunk(TOKENS[:64], 0, long, None)])
    ours.pool.copy_(reference.pool)
    steps = [
        [Chunk(TOKENS[64:66], 64, long, None)],
        [
            Chunk([5, 6], 0, short, GREEDY),
            Chunk(TOKENS[66:72], 66, long, GREEDY),
            Chunk([9], block_size, sharing, GREEDY),
        ],
        # Three decodes are padded to a graph of four, and the longest is cut into spans.
        [
            Chunk([1], 72, long, GREEDY),
            Chunk([2], block_size + 1, sharing, GREEDY),
            Chunk([3], 2, short, GREEDY),
        ],
    ]
    tolerance = 3e-4 if dtype is torch.float32 else 0.05
    for step in steps:
        torch.testing.assert_close(
            ours.logits(step), reference.logits(step), atol=tolerance, rtol=0
        )
    # The same slots were written, and no others.
    torch.testing.assert_close(
        ours.pool.float(), reference.pool, atol=tolerance, rtol=0, equal_nan=True
    )


def test_tokens_are_the_reference_s_in_a_graph_and_outside_one(tiny_model):
    def generate(runner):
        samplings = [Sampling(1.5, top_p=0.9, seed=3), GREEDY]
        prompts = [Chunk([4, 5], 0, [i], each) for i, each in enumerate(samplings)]
        first = runner.run([Chunk([6], 0, [2], None), *prompts])
        decodes = [Chunk([first[i]], 2, [i], each) for i, each in enumerate(samplings)]
        return first, runner.run(decodes), runner.run([])

    ours, reference = runners(tiny_model, torch.float32, 16)
    assert generate(ours) == generate(reference)


@pytest.mark.parametrize(
    ("chunk", "complaint"),
    [
        (Chunk([1], 0, [64], GREEDY), "no such block"),
        (Chunk([1], 0, [-1], GREEDY), "no such block"),
        (Chunk([320], 0, [0], GREEDY), "no such token"),
        (Chunk([1], 16, [0], GREEDY), "too few blocks"),
    ],
)
def test_nothing_unchecked_becomes_an_address(tiny_model, chunk, complaint):
    with pytest.raises(AssertionError, match=complaint):
        runners(tiny_model, torch.float32, 16)[0].run([chunk])
