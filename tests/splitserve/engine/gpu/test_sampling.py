"""The sampling kernel against the host's sampler."""

import numpy as np
import pytest
import torch

from splitserve.engine.gpu.batch import sampling_options
from splitserve.engine.gpu.kernels.sampling import sample as kernel
from splitserve.engine.runner import Sampling
from splitserve.engine.sampler import sample

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TILE = 32  # a row takes three, the last of them partly filled
VOCAB_SIZE = 75
# The interpreter computes both sides of a `where` in numpy, which warns of the unused one.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def on_device(logits, samplings):
    options = [sampling_options(sampling, 0) for sampling in samplings]
    floats = torch.tensor(options, dtype=torch.int32, device=DEVICE).view(torch.float32)
    tokens = torch.full((len(logits),), -1, dtype=torch.int32, device=DEVICE)
    kernel[len(logits),](torch.tensor(logits, device=DEVICE), floats, tokens, VOCAB_SIZE, TILE)
    return tokens.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1e-320},
        {"temperature": 2},
        {"temperature": 2, "top_k": 7},
        {"temperature": 2, "top_k": 99},
        {"temperature": 1.5, "top_p": 0.55},
        {"temperature": 1, "top_p": 0},
        {"temperature": 3, "top_k": 12, "top_p": 0.95},
    ],
)
def test_the_device_draws_the_host_s_token_even_among_ties(options):
    logits = np.random.default_rng(0).normal(0, 1.5, (6, VOCAB_SIZE)).astype(np.float32)
    logits[::2] = logits[::2].round().clip(max=2)
    logits[1, ::3] = -np.inf
    samplings = [Sampling(**options, seed=seed) for seed in range(len(logits))]
    expected = [sample(row, sampling, 0) for row, sampling in zip(logits, samplings, strict=True)]
    assert on_device(logits, samplings) == expected


def test_logits_that_are_not_finite_still_give_a_token():
    logits = np.zeros((4, VOCAB_SIZE), np.float32)
    logits[0], logits[1], logits[2, 70], logits[3, :-1] = np.nan, -np.inf, np.inf, np.nan
    assert on_device(logits, [Sampling(1, 5, 0.5)] * 4) == [0, 0, 70, VOCAB_SIZE - 1]
