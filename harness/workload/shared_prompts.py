"""The prompts of one live run, which share what the workload's requests share and nothing else."""

import secrets

import numpy as np

from harness.workload.samples import plain_ids
from harness.workload.workload import Lengths, Workload


class SharedPrompts:
    """Asked in the order in which the requests are sent. Made-up tokens are this run's alone.

    A later turn holds the model's own answer, so that it finds that answer's KV. Arrivals do not
    wait for answers: what has not come when the next turn is sent keeps its stand-in for good.
    """

    def __init__(self, workload: Workload, vocab_size: int) -> None:
        self._workload = workload
        self._plain_ids = plain_ids(vocab_size)
        # Not the spec's seed: a later run must not find these prompts in the server's cache.
        self._seed = secrets.randbits(64)
        self._rng = np.random.default_rng(self._seed)
        # By segment: where in a request an answer starts, and its tokens.
        self._streaming: dict[int, tuple[int, list[int]]] = {}
        self._answers: dict[int, tuple[int, Lengths]] = {}
        self._pass = 0

    def next(self, row: int, pass_number: int) -> tuple[Lengths, list[int] | None]:
        """A prompt and, if a later turn repeats its answer, a list for the caller to put it in."""
        workload, tree = self._workload, self._workload.prefixes
        length = int(workload.prompt_lens[row])
        tokens = workload.prompts[row].copy() if workload.prompts else self._draw(self._rng, length)
        if tree is None:
            return tokens, None
        if pass_number > self._pass:
            self._pass, self._streaming, self._answers = pass_number, {}, {}
        _, segments, ends = tree.chains(np.array([row]), np.array([pass_number]))
        answer: list[int] | None = None
        start = 0
        for segment, end in zip(segments.tolist(), ends.tolist(), strict=True):
            if workload.prompts is None and start < length:
                made_up = self._draw(np.random.default_rng([self._seed, segment]), end - start)
                tokens[start:end] = made_up[: length - start]
            if end > length:
                answer = [] if answer is None else answer
                self._streaming[segment] = length, answer
            else:
                self._put_answer(segment, tokens[:end])
            start = end
        return tokens, answer

    def _put_answer(self, segment: int, tokens: Lengths) -> None:
        if streaming := self._streaming.pop(segment, None):
            self._answers[segment] = streaming[0], np.array(streaming[1], np.int32)
        if found := self._answers.get(segment):
            start, answer = found
            tokens[start : start + len(answer)] = answer[: len(tokens) - start]

    def _draw(self, rng: np.random.Generator, count: int) -> Lengths:
        return rng.integers(*self._plain_ids, count, np.int32)
