"""Prepares a run's requests. Where it can it encodes them, so that sending one is a read."""

import pickle
from collections.abc import Callable, Sequence
from typing import IO

import msgspec

from harness.mlperf.endpoint import Endpoint
from harness.mlperf.job import Bodies, Composition, StoredBody
from harness.mlperf.requests import Header
from harness.models import config_of
from harness.workload.samples import Sample, sampler
from harness.workload.tokenizer import Tokenizer, load_tokenizer
from harness.workload.workload import Workload
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import Spec

# A prefix cache matches from a prompt's start, so a few new tokens there make all of it new.
_NUM_FRESH_TOKENS = 8
_MOST_FRESH_CHOICES = 1024


def write_bodies(
    endpoint: Endpoint,
    spec: Spec,
    workload: Workload,
    rows: Sequence[int],
    file: IO[bytes],
    *,
    is_timed: bool,
) -> Bodies | Composition:
    try:
        vocab_size = config_of(spec).vocab_size
    except UnsupportedModel:
        vocab_size = load_tokenizer(spec).vocab_size
    sample_of, is_made_up = sampler(workload, spec, vocab_size), workload.prompts is None
    tokenizer = None if endpoint.takes_ids else load_tokenizer(spec)
    # A workload that states its sharing is sent in its own order, whatever the rows are.
    sent = range(min(len(rows), len(workload))) if workload.states_sharing else ()
    longest = max((*rows, *sent), key=lambda row: workload.prompt_lens[row])
    header = Header(
        endpoint,
        workload.prompt_lens[list(rows)].tolist(),
        [workload.max_tokens(row) for row in rows],
        endpoint.prompt_of(sample_of(longest).token_ids, tokenizer),
        int(workload.prompt_lens[longest]),
    )
    file.write(msgspec.json.encode(header) + b"\n")
    shares = workload.prefixes is not None if is_made_up else workload.states_sharing
    if not (is_timed and (shares or endpoint.keeps_runs_apart or spec.sessions)):
        return _encoded(endpoint, tokenizer, sample_of, rows, file, is_made_up)
    pickle.dump(workload, file)
    file.flush()
    return Composition(file.fileno(), list(rows), endpoint, vocab_size, bool(spec.sessions))


def _encoded(
    endpoint: Endpoint,
    tokenizer: Tokenizer | None,
    sample_of: Callable[[int], Sample],
    rows: Sequence[int],
    file: IO[bytes],
    is_made_up: bool,
) -> Bodies:
    stored: dict[int, StoredBody] = {}
    left_out: set[int] = set()
    for row in dict.fromkeys(rows):
        sample = sample_of(row)
        num_fresh = min(_NUM_FRESH_TOKENS, len(sample.token_ids) - 1) if is_made_up else 0
        prompt = endpoint.prompt_of(sample.token_ids[num_fresh:], tokenizer)
        body = endpoint.body(prompt, sample.max_tokens, sample.ignore_eos)
        forced = sample.max_tokens if sample.ignore_eos else None
        stored[row] = StoredBody(
            file.tell(), len(body), forced, num_fresh, endpoint.prompt_offset(body)
        )
        file.write(body)
        if len(left_out) < _MOST_FRESH_CHOICES:
            left_out.update(sample.token_ids[:num_fresh])
    file.flush()
    # Without its brackets or quotes, an encoded token can go at the start of any prompt.
    comma = b"" if tokenizer else b","
    prompts = (endpoint.prompt_of([token], tokenizer) for token in left_out)
    fresh = {msgspec.json.encode(prompt)[1:-1] + comma for prompt in prompts}
    return Bodies(file.fileno(), [stored[row] for row in rows], sorted(fresh))
