"""What is sent for each sample of a workload."""

from collections.abc import Sequence
from typing import overload

import msgspec
import numpy as np

from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput


class Sample(msgspec.Struct, frozen=True):
    token_ids: list[int]
    max_tokens: int
    ignore_eos: bool
    reference: str | None = None


def plain_ids(vocab_size: int) -> tuple[int, int]:
    """The range to draw from. Tokenizers keep their special tokens at either end."""
    return vocab_size // 32, vocab_size - vocab_size // 16


def samples_of(workload: Workload, spec: Spec, vocab_size: int) -> Sequence[Sample]:
    """Samples are made when they are asked for, so a long trace costs nothing."""
    for number, prompt in enumerate(workload.prompts or (), 1):
        if prompt.max() >= vocab_size:
            raise BadInput(
                f"sample {number} of {workload.name} has token id {prompt.max()}, but "
                f"{spec.model} has {vocab_size} tokens: it was tokenized for another model"
            )
    return _Samples(workload, spec.seed, vocab_size)


class _Samples(Sequence[Sample]):
    def __init__(self, workload: Workload, seed: int, vocab_size: int) -> None:
        self._workload = workload
        self._seed = seed
        self._plain_ids = plain_ids(vocab_size)

    def __len__(self) -> int:
        return len(self._workload)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        rows = range(len(self))
        if isinstance(index, slice):
            return [self._sample(row) for row in rows[index]]
        return self._sample(rows[index])

    def _sample(self, row: int) -> Sample:
        workload = self._workload
        if workload.prompts is not None:
            token_ids = workload.prompts[row].tolist()
        else:
            rng = np.random.default_rng([self._seed, row])
            token_ids = rng.integers(*self._plain_ids, int(workload.prompt_lens[row])).tolist()
        return Sample(
            token_ids=token_ids,
            max_tokens=workload.max_tokens(row),
            ignore_eos=workload.ignore_eos,
            reference=workload.references[row] if workload.references else None,
        )
