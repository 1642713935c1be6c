"""A sample of requests, which can be stretched to any mean lengths."""

import dataclasses
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import structs
from numpy.typing import ArrayLike

from harness.workload.arrivals import query_rows
from harness.workload.prefixes import NO_SEGMENT, Prefixes
from harness.workload.workload import Lengths, Workload

_SAMPLE_ROWS = 4096  # so that a sample fits in a ConfigMap


class Mix(NamedTuple):
    """The mean lengths, in tokens."""

    prompt: float
    answer: float


class Sample(msgspec.Struct, frozen=True, kw_only=True):
    """Some of a workload's requests, with no text. Live traffic tells only its mean lengths, so it
    is taken to have this sample's spread, and to share as much of its prompts.
    """

    prompt_lens: list[int]
    output_lens: list[int]
    # As in `Prefixes`, or empty.
    parents: list[int] = []
    ends: list[int] = []
    last_segments: list[int] = []
    lasting_len: int = 0

    @classmethod
    def of(cls, workload: Workload) -> "Sample":
        """A trace gives its first rows, since a preview may not know the later ones."""
        rows = np.arange(min(len(workload), _SAMPLE_ROWS))
        if workload.arrivals_s is None:
            rows = query_rows(workload, 0, len(rows))
        sample = cls(
            prompt_lens=workload.prompt_lens[rows].tolist(),
            output_lens=workload.output_lens[rows].tolist(),
        )
        if not (workload.states_sharing and (tree := workload.prefixes)):
            return sample
        kept = np.unique(tree.chains(rows, 0 * rows).ids)

        def renumbered(segments: Lengths) -> list[int]:
            places = np.where(segments == NO_SEGMENT, NO_SEGMENT, np.searchsorted(kept, segments))
            return [*map(int, places)]

        return structs.replace(
            sample,
            parents=renumbered(tree.parents[kept]),
            ends=tree.ends[kept].tolist(),
            last_segments=renumbered(tree.last_segments[rows]),
            lasting_len=tree.lasting_len,
        )

    def workload(self) -> Workload:
        prompts, answers, parents, ends, lasts = (
            np.array(column, np.int32) for column in structs.astuple(self)[:-1]
        )
        tree = Prefixes(
            parents=parents,
            ends=ends,
            last_segments=lasts,
            is_stated=True,
            lasting_len=self.lasting_len,
        )
        return Workload(
            name="",
            prompt_lens=prompts,
            output_lens=answers,
            max_output_tokens=int(answers.max()),
            longest_request=int((prompts + answers).max()),
            prefixes=tree if self.ends else None,
        )


def mix_of(workload: Workload) -> Mix:
    return Mix(float(workload.prompt_lens.mean()), float(workload.output_lens.mean()))


def spreads_of(workload: Workload) -> Mix:
    """Each length's standard deviation over its mean."""
    return Mix(*(float(n.std() / n.mean()) for n in (workload.prompt_lens, workload.output_lens)))


def stretched(workload: Workload, mix: Mix, max_seq_len: int) -> Workload:
    own = mix_of(workload)
    factor, tree = mix.prompt / own.prompt, workload.prefixes
    prompts, answers = within(
        workload.prompt_lens * factor, workload.output_lens * (mix.answer / own.answer), max_seq_len
    )
    if tree:
        ends = np.maximum(np.rint(tree.ends * factor), 1).astype(np.int32)
        tree = dataclasses.replace(tree, ends=ends, lasting_len=round(tree.lasting_len * factor))
    return dataclasses.replace(workload, prompt_lens=prompts, output_lens=answers, prefixes=tree)


def within(prompts: ArrayLike, answers: ArrayLike, max_seq_len: int) -> tuple[Lengths, Lengths]:
    """As whole tokens, cut to what a worker takes."""
    prompt_lens = np.clip(np.rint(prompts), 1, max_seq_len - 1).astype(np.int32)
    return prompt_lens, np.clip(np.rint(answers), 1, max_seq_len - prompt_lens).astype(np.int32)
