"""The kernels against the torch path, and the device's sampler against the host's."""

import torch

from benchmarks.gpu_check.models import BLOCK_SIZE, random_tokens, scattered_tables
from benchmarks.gpu_check.results import Check
from splitserve.engine.gpu.batch import sampling_options
from splitserve.engine.gpu.ops import sample as sample_on_device
from splitserve.engine.gpu.runner import GpuRunner
from splitserve.engine.model import Model
from splitserve.engine.runner import Chunk, Sampling
from splitserve.engine.sampler import sample
from splitserve.engine.torch_runner import TorchRunner

_SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.3},
    {"temperature": 1, "top_k": 40},
    {"temperature": 0.3, "top_p": 0.9},
    {"temperature": 1, "top_k": 50, "top_p": 0.8},
]


def check_logits(model: Model) -> list[Check]:
    """Rounding to 16 bits moves logits. The kernels may move them little more than torch does."""
    lengths = [2100, 700, 333, 65, 2] if model.head.is_cuda else [100, 35, 2]
    tables = scattered_tables([length + 2 for length in lengths])
    prompts = [random_tokens(model, length + 2, seed=length) for length in lengths]
    # The second prompt begins like the first, and shares its first block.
    prompts[1][:BLOCK_SIZE], tables[1][0] = prompts[0][:BLOCK_SIZE], tables[0][0]

    def chunk(index: int, start: int, end: int) -> Chunk:
        return Chunk(prompts[index][start:end], start, tables[index], Sampling())

    cut, rest = lengths[0] // 2 + 1, list(enumerate(lengths))[2:]
    steps = {
        "ragged prompts": [chunk(0, 0, cut), *(chunk(i, 0, n) for i, n in rest)],
        "a second chunk, a shared block and decodes": [
            chunk(0, cut, lengths[0]),
            chunk(1, BLOCK_SIZE, lengths[1]),
            *(chunk(i, n, n + 1) for i, n in rest),
        ],
        "a padded batch of decodes": [
            chunk(i, n + (i > 1), n + (i > 1) + 1) for i, n in enumerate(lengths)
        ],
    }
    num_blocks = sum(map(len, tables))
    runners = (
        TorchRunner(model, num_blocks, BLOCK_SIZE, torch.float32),
        TorchRunner(model, num_blocks, BLOCK_SIZE),
        GpuRunner(model, num_blocks, BLOCK_SIZE, len(lengths)),
    )
    runners[2].pool.fill_(torch.nan)
    checks = []
    for name, chunks in steps.items():
        exact, *rounded = (runner.logits(chunks) for runner in runners)
        of_torch, of_kernels = (
            float(((logits - exact).norm(dim=1) / exact.norm(dim=1)).max()) for logits in rounded
        )
        found = f"{of_kernels:.2%} from fp32 in the worst row; the torch path is {of_torch:.2%}"
        checks.append(Check(f"logits of {name}", of_kernels <= 1.5 * of_torch, found))
    return checks


def check_sampling(model: Model) -> Check:
    """The device adds weights in fp32, so a draw at the edge of a token may go to its neighbour."""
    num_rows = 500 if model.head.is_cuda else 10
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(num_rows, model.config.vocab_size, generator=generator)
    logits = logits.to(model.head)
    samplings = [Sampling(**_SAMPLINGS[row % len(_SAMPLINGS)], seed=row) for row in range(num_rows)]
    options = torch.tensor([sampling_options(each, 7) for each in samplings], dtype=torch.int32)
    found = sample_on_device(logits, options.flatten().to(logits.device)).tolist()
    on_host = logits.float().cpu().numpy()
    num_equal = sum(
        token == sample(row, sampling, 7)
        for token, row, sampling in zip(found, on_host, samplings, strict=True)
    )
    found_text = f"{num_equal} of {num_rows} tokens equal the host sampler's"
    return Check("sampling", num_equal >= 0.99 * num_rows, found_text)
