"""The load generator's side of `bodies.py`: the request to send for each query."""

import os
import pickle
import random
import secrets
from collections import Counter
from typing import IO, NamedTuple

import msgspec
import numpy as np

from harness.mlperf.endpoint import Endpoint
from harness.mlperf.job import Bodies, Composition
from harness.workload.samples import plain_ids
from harness.workload.shared_prompts import SharedPrompts
from harness.workload.workload import Workload
from splitserve.config.spec import Spec

NUM_TAG_TOKENS = 4


class Header(msgspec.Struct, frozen=True):
    """The first line of the file of bodies: what the answers' counts are held against."""

    endpoint: Endpoint
    prompt_lens: list[int]  # of each sample
    max_tokens: list[int]
    longest_prompt: list[int] | str
    longest_prompt_len: int


class Request(NamedTuple):
    body: bytes
    num_prompt_tokens: int
    max_tokens: int
    is_forced: bool  # to `max_tokens`, by `ignore_eos`
    answer_ids: list[int] | None = None  # where to keep the answer, which a later turn repeats
    least_cached: int = 0  # with fewer cached tokens, a session has lost most of its context


def open_requests(bodies: Bodies | Composition, spec: Spec) -> "StoredRequests | ComposedRequests":
    with os.fdopen(bodies.fd, "rb", closefd=False) as file:
        file.seek(0)
        header = msgspec.json.decode(file.readline(), type=Header)
        if isinstance(bodies, Bodies):
            return StoredRequests(header, bodies)
        return ComposedRequests(header, bodies, file, spec)


class StoredRequests:
    def __init__(self, header: Header, bodies: Bodies) -> None:
        self.header = header
        self._bodies = bodies

    def next(self, sample: int) -> Request:
        bodies, stored = self._bodies, self._bodies.samples[sample]
        body, at = os.pread(bodies.fd, stored.size, stored.offset), stored.prompt_at
        if stored.num_fresh_tokens:
            # Unseeded on purpose: a later run must not find these prompts in the server's cache.
            fresh = random.choices(bodies.fresh_tokens, k=stored.num_fresh_tokens)
            body = b"".join((body[:at], *fresh, body[at:]))
        header, is_forced = self.header, stored.forced_tokens is not None
        return Request(body, header.prompt_lens[sample], header.max_tokens[sample], is_forced)


class ComposedRequests:
    """Encodes each request when it is due, since it depends on the run, the pass and answers."""

    def __init__(
        self, header: Header, composition: Composition, file: IO[bytes], spec: Spec
    ) -> None:
        from harness.workload.tokenizer import load_tokenizer

        self.header = header
        self._workload: Workload = pickle.load(file)  # the parent's own, in a nameless file
        self._rows, self._endpoint = composition.rows, composition.endpoint
        self._plain_ids = plain_ids(composition.vocab_size)
        self._prompts = SharedPrompts(self._workload, composition.vocab_size)
        self._are_turns = composition.are_turns
        self._tokenizer = None if self._endpoint.takes_ids else load_tokenizer(spec)
        self._run = secrets.randbits(64)
        self._num_sent = 0
        self._times_sent: Counter[int] = Counter()

    def next(self, sample: int) -> Request:
        workload, endpoint = self._workload, self._endpoint
        # LoadGen shuffles its samples, which would send a turn before the one that it continues.
        is_in_order = workload.states_sharing and not self._are_turns
        row = self._num_sent % len(workload) if is_in_order else self._rows[sample]
        pass_number = self._times_sent[row]
        self._num_sent += 1
        self._times_sent[row] += 1
        least_cached = 0
        if self._are_turns:
            tokens, answer_ids, least_cached = self._prompts.next_turn(row)
        else:
            tokens, answer_ids = self._prompts.next(row, pass_number)
        ids, max_tokens, salt = tokens.tolist(), workload.max_tokens(row), None
        if endpoint.keeps_runs_apart == "salt":
            salt = f"{self._run:016x}-{pass_number}"
        elif endpoint.keeps_runs_apart == "tag":
            rng = np.random.default_rng([self._run, pass_number])
            ids[:0] = rng.integers(*self._plain_ids, NUM_TAG_TOKENS).tolist()
            max_tokens = max(1, min(max_tokens, workload.longest_request - len(ids)))
        prompt = endpoint.prompt_of(ids, self._tokenizer)
        body = endpoint.body(prompt, max_tokens, workload.ignore_eos, cache_salt=salt)
        return Request(body, len(ids), max_tokens, workload.ignore_eos, answer_ids, least_cached)
