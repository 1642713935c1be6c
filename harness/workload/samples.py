"""What is sent for each sample of a workload."""

from collections.abc import Callable

import msgspec
import numpy as np

from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput


class Sample(msgspec.Struct, frozen=True):
    token_ids: list[int]
    max_tokens: int
    ignore_eos: bool


def plain_ids(vocab_size: int) -> tuple[int, int]:
    """The range to draw from. Tokenizers keep their special tokens at either end."""
    return vocab_size // 32, vocab_size - vocab_size // 16


def sampler(workload: Workload, spec: Spec, vocab_size: int) -> Callable[[int], Sample]:
    """A row's sample is made when it is asked for, so a long trace costs nothing."""
    for number, prompt in enumerate(workload.prompts or (), 1):
        if prompt.max() >= vocab_size:
            raise BadInput(
                f"sample {number} of {workload.name} has token id {prompt.max()}, but "
                f"{spec.model} has {vocab_size} tokens: it was tokenized for another model"
            )

    def sample(row: int) -> Sample:
        if workload.prompts is not None:
            token_ids = workload.prompts[row].tolist()
        else:
            rng = np.random.default_rng([spec.seed, row])
            length = int(workload.prompt_lens[row])
            token_ids = rng.integers(*plain_ids(vocab_size), length).tolist()
        return Sample(token_ids, workload.max_tokens(row), workload.ignore_eos)

    return sample
