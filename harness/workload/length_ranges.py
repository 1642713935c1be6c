"""Workloads given as lengths: `1000:500`, or ranges such as `820-1024:820-1024`."""

import re
from typing import NamedTuple

import numpy as np

from harness.workload.context import MAX_TOKENS, context_of
from harness.workload.workload import Lengths, Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

_RANGE = re.compile(r"\s*(\d{1,12})\s*(?:[-\u2013]\s*(\d{1,12})\s*)?", re.ASCII)
_NUM_SAMPLES = 1024


class LengthRange(NamedTuple):
    least: int
    most: int

    def __str__(self) -> str:
        return f"{self.least}-{self.most}" if self.least != self.most else str(self.most)

    def draw(self, rng: np.random.Generator) -> Lengths:
        """Evenly spaced and shuffled, so that no seed shifts the mean."""
        spaced = np.linspace(self.least, self.most + 1, 2 * _NUM_SAMPLES + 1)[1::2]
        return rng.permutation(np.minimum(spaced, MAX_TOKENS).astype(np.int32))


def parse_range(text: str) -> LengthRange | None:
    match = _RANGE.fullmatch(text)
    return LengthRange(int(match[1]), int(match[2] or match[1])) if match else None


def parse_ranges(text: str) -> tuple[LengthRange, LengthRange] | None:
    """The prompts' and the answers' lengths, or None for any other text."""
    prompt, answer = map(parse_range, text.partition(":")[::2])
    return (prompt, answer) if prompt and answer else None


def of_ranges(prompt: LengthRange, answer: LengthRange, spec: Spec) -> Workload:
    name = f"{prompt}:{answer}"
    if not min(*prompt, *answer):
        raise BadInput(f"workload {name}: a prompt and an answer each need at least one token")
    if prompt.least > prompt.most or answer.least > answer.most:
        raise BadInput(f"workload {name}: write a range with its smaller end first")
    cap = min(answer.most, spec.max_output_tokens or answer.most)
    context_of(spec).check(f"workload {name}", prompt.most, cap)
    rng = np.random.default_rng(spec.seed)
    cut = "every answer" if cap < answer.least else "the longer answers"
    return Workload(
        name=name,
        prompt_lens=prompt.draw(rng),
        output_lens=np.minimum(answer.draw(rng), cap),
        max_output_tokens=cap,
        longest_request=prompt.most + cap,
        notes=(f"--max-output-tokens cuts {cut} to {cap}.",) if cap < answer.most else (),
    )
