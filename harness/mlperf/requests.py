"""The load generator's side of `bodies.py`: the request to send for each query."""

import os
import pickle
import random
import secrets
from collections import Counter
from typing import NamedTuple

import numpy as np

from harness.mlperf.job import Bodies, Composition
from harness.workload.samples import plain_ids
from harness.workload.shared_prompts import SharedPrompts
from harness.workload.workload import Workload
from splitserve.config.spec import Spec

NUM_TAG_TOKENS = 4


class Request(NamedTuple):
    body: bytes
    forced_tokens: int | None  # the answer's length, under `ignore_eos`
    answer_ids: list[int] | None = None  # where to keep the answer, which a later turn repeats


class StoredRequests:
    def __init__(self, bodies: Bodies) -> None:
        self._bodies = bodies

    def next(self, sample: int) -> Request:
        bodies, stored = self._bodies, self._bodies.samples[sample]
        body, at = os.pread(bodies.fd, stored.size, stored.offset), stored.prompt_at
        if stored.num_fresh_tokens:
            # Unseeded on purpose: a later run must not find these prompts in the server's cache.
            fresh = random.choices(bodies.fresh_tokens, k=stored.num_fresh_tokens)
            body = b"".join((body[:at], *fresh, body[at:]))
        return Request(body, stored.forced_tokens)


class ComposedRequests:
    """Encodes each request when it is due, since it depends on the run, the pass and answers."""

    def __init__(self, composition: Composition, spec: Spec) -> None:
        from harness.workload.tokenizer import load_tokenizer

        with os.fdopen(composition.fd, "rb") as file:
            file.seek(0)
            self._workload: Workload = pickle.load(file)  # the parent's own, in a nameless file
        self._rows, self._endpoint = composition.rows, composition.endpoint
        self._plain_ids = plain_ids(composition.vocab_size)
        self._prompts = SharedPrompts(self._workload, composition.vocab_size)
        self._tokenizer = None if self._endpoint.takes_ids else load_tokenizer(spec)
        self._run = secrets.randbits(64)
        self._num_sent = 0
        self._times_sent: Counter[int] = Counter()

    def next(self, sample: int) -> Request:
        workload, endpoint = self._workload, self._endpoint
        # LoadGen shuffles its samples, which would send a turn before the one that it continues.
        row = self._num_sent % len(workload) if workload.states_sharing else self._rows[sample]
        pass_number = self._times_sent[row]
        self._num_sent += 1
        self._times_sent[row] += 1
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
        return Request(body, max_tokens if workload.ignore_eos else None, answer_ids)
