"""The prompts of one live run, which share what the workload's requests share and nothing else."""

import secrets

import numpy as np
from numpy.typing import NDArray

from harness.workload.samples import plain_ids
from harness.workload.workload import Lengths, Workload

Chain = list[tuple[int, int]]  # each segment's id and end
NUM_COPY_TOKENS = 4  # made up in real prompts, to tell the copies of a session apart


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
        self._sent: set[int] = set()  # segments, of sessions' turns

    def next(self, row: int, pass_number: int) -> tuple[Lengths, list[int] | None]:
        """A prompt and, if a later turn repeats its answer, a list for the caller to put it in."""
        if pass_number > self._pass:
            self._pass, self._streaming, self._answers = pass_number, {}, {}
        chain, prompts = self._chain(row, pass_number), self._workload.prompts
        tokens = prompts[row].copy() if prompts else self._made_up(row, chain)
        return tokens, self._with_answers(tokens, chain)

    def next_turn(self, row: int) -> tuple[Lengths, list[int] | None, int]:
        """As `next`, where the rows are copies of sessions.

        The third value is halfway through what the turn repeats of its own session, or 0.
        """
        workload, chain = self._workload, self._chain(row, 0)
        assert workload.sessions
        tokens, head = self._made_up(row, chain), int(workload.sessions.shared_tokens[row])
        if workload.prompts:
            own = slice(head, head + NUM_COPY_TOKENS)
            tokens, made_up = workload.prompts[row].copy(), tokens
            tokens[own] = made_up[own]
        repeated = min(
            len(tokens), max((end for id_, end in chain if id_ in self._sent), default=0)
        )
        self._sent.update(id_ for id_, _ in chain)
        halfway = (head + repeated) // 2 if repeated > head else 0
        return tokens, self._with_answers(tokens, chain), halfway

    def _chain(self, row: int, pass_number: int) -> Chain:
        if (tree := self._workload.prefixes) is None:
            return []
        _, segments, ends = tree.chains(np.array([row]), np.array([pass_number]))
        return list(zip(segments.tolist(), ends.tolist(), strict=True))

    def _made_up(self, row: int, chain: Chain) -> Lengths:
        """A token is a hash of its segment and position, since a chain may have hundreds."""
        length, (least, end) = int(self._workload.prompt_lens[row]), self._plain_ids
        parts = np.array([*chain, (self._rng.integers(2**62), length)])
        counts = np.diff(np.minimum(parts[:, 1], length), prepend=0)
        keys = np.repeat(_mixed(parts[:, 0].astype(np.uint64) ^ np.uint64(self._seed)), counts)
        hashes = _mixed(keys ^ np.arange(length, dtype=np.uint64))
        return (hashes % np.uint64(end - least)).astype(np.int32) + np.int32(least)

    def _with_answers(self, tokens: Lengths, chain: Chain) -> list[int] | None:
        """Put earlier answers into a prompt. Returns the list for its own, if that is repeated."""
        answer: list[int] | None = None
        for segment, end in chain:
            if end > len(tokens):
                answer = [] if answer is None else answer
                self._streaming[segment] = len(tokens), answer
            else:
                self._put_answer(segment, tokens[:end])
        return answer

    def _put_answer(self, segment: int, tokens: Lengths) -> None:
        if streaming := self._streaming.pop(segment, None):
            self._answers[segment] = streaming[0], np.array(streaming[1], np.int32)
        if found := self._answers.get(segment):
            start, answer = found
            tokens[start : start + len(answer)] = answer[: len(tokens) - start]


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finalizer of Steele, Lea and Flood's SplitMix64."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
