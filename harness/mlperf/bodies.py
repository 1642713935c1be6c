"""Encodes a run's requests beforehand, so that sending one is a read and a write."""

from collections.abc import Sequence
from typing import IO

import msgspec

from harness.mlperf.endpoint import Endpoint
from harness.mlperf.job import Bodies, StoredBody
from harness.models import config_of
from harness.workload.samples import samples_of
from harness.workload.workload import Workload
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import Spec

# A prefix cache matches from a prompt's start, so a few new tokens there make all of it new.
_NUM_FRESH_TOKENS = 8
_MOST_FRESH_CHOICES = 1024


def write_bodies(
    endpoint: Endpoint, spec: Spec, workload: Workload, rows: Sequence[int], file: IO[bytes]
) -> Bodies:
    from harness.workload.tokenizer import load_tokenizer

    tokenizer = None if endpoint.takes_ids else load_tokenizer(spec)

    def prompt_of(ids: list[int]) -> list[int] | str:
        # The chat route adds the template's special tokens itself.
        return tokenizer.decode(ids, skip_special_tokens=endpoint.is_chat) if tokenizer else ids

    try:
        vocab_size = config_of(spec).vocab_size
    except UnsupportedModel:
        vocab_size = load_tokenizer(spec).vocab_size
    samples, is_made_up = samples_of(workload, spec, vocab_size), workload.prompts is None
    stored: dict[int, StoredBody] = {}
    left_out: set[int] = set()
    for row in dict.fromkeys(rows):
        sample = samples[row]
        num_fresh = min(_NUM_FRESH_TOKENS, len(sample.token_ids) - 1) if is_made_up else 0
        prompt = prompt_of(sample.token_ids[num_fresh:])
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
    fresh = {msgspec.json.encode(prompt_of([token]))[1:-1] + comma for token in left_out}
    return Bodies(file.fileno(), [stored[row] for row in rows], sorted(fresh))
