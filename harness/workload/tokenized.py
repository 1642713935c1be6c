"""A table's prompts as token ids, and its reference answers as lengths."""

from dataclasses import dataclass

import numpy as np

from harness.models import PRESETS, checkpoint_of
from harness.workload.context import Context
from harness.workload.limits import in_parts
from harness.workload.prompts import Prompt, plain_text
from harness.workload.table import Table
from harness.workload.tokenizer import Tokenizer, load_tokenizer
from harness.workload.workload import Lengths
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

_CHARACTERS_PER_TOKEN = 4
_MAX_CHARACTERS_PER_TOKEN = 32  # text that is longer still cannot fit, and need not be tokenized
_CHUNK = 256


@dataclass(frozen=True)
class Tokenized:
    prompt_lens: Lengths
    reference_lens: Lengths  # 0 where there is no reference
    prompts: list[Lengths] | None  # None if the lengths are estimates
    notes: tuple[str, ...] = ()


def tokenize(table: Table, spec: Spec, context: Context) -> Tokenized:
    references = [reference or "" for reference in table.references]
    ids = [prompt for prompt in table.prompts if isinstance(prompt, np.ndarray)]
    if len(ids) == len(table.prompts):  # no tokenizer is needed, and references only guide a guess
        return Tokenized(_lens(ids), _estimates(references), ids)
    try:
        tokenizer = load_tokenizer(spec)
    except BadInput:
        # A preset's tokenizer is gated, and a folder may hold a config alone. Both can be planned.
        if spec.checkpoint and spec.model in PRESETS:
            raise
        note = (
            f"Without the tokenizer of {checkpoint_of(spec)}, a token is taken to be "
            f"{_CHARACTERS_PER_TOKEN} characters, and made-up prompts of those lengths stand in "
            "for the real ones. Give --checkpoint, or HF_TOKEN, for exact lengths."
        )
        return Tokenized(_estimates(table.prompts), _estimates(references), None, (note,))
    longest = _MAX_CHARACTERS_PER_TOKEN * context.num_tokens
    rendered = [_rendered(table, row, tokenizer) for row in range(len(table.prompts))]
    texts = [text if len(text) <= longest else "" for text in rendered]
    prompts = [
        given if isinstance(given, np.ndarray) else encoded
        for given, encoded in zip(table.prompts, _encode(texts, tokenizer), strict=True)
    ]
    answers = _encode([reference[:longest] for reference in references], tokenizer)
    too_long = np.array([len(text) > longest for text in rendered])
    prompt_lens = np.where(too_long, _estimates(rendered), _lens(prompts))
    return Tokenized(prompt_lens, _lens(answers), prompts)


def _rendered(table: Table, row: int, tokenizer: Tokenizer) -> str:
    prompt = table.prompts[row]
    if isinstance(prompt, np.ndarray):
        return ""
    if isinstance(prompt, str):
        if tokenizer.is_templated(prompt):
            return prompt
        prompt = [{"role": "user", "content": prompt.strip()}]
    try:
        return tokenizer.render(prompt)
    except BadInput as error:
        raise BadInput(f"{table.place(row)}: {error}") from error


def _encode(texts: list[str], tokenizer: Tokenizer) -> list[Lengths]:
    return [
        np.array(ids, np.int32)
        for part in in_parts(texts, _CHUNK)
        for ids in tokenizer.encode_each(part)
    ]


def _lens(sequences: list[Lengths]) -> Lengths:
    return np.array([len(each) for each in sequences], np.int32)


def _estimates(prompts: list[Prompt] | list[str]) -> Lengths:
    return np.array([_estimate(prompt) for prompt in prompts], np.int32)


def _estimate(prompt: Prompt) -> int:
    if isinstance(prompt, np.ndarray):
        return len(prompt)
    return -(-len(plain_text(prompt)) // _CHARACTERS_PER_TOKEN)


def stand_in_tokens(prompt: Prompt) -> Lengths:
    """Without a tokenizer: a number for each token's worth of characters, equal where they are."""
    if isinstance(prompt, np.ndarray):
        return prompt
    codes = np.frombuffer(plain_text(prompt).encode("utf-32-le"), np.int32)
    whole = len(codes) - len(codes) % _CHARACTERS_PER_TOKEN
    places = 211 ** np.arange(_CHARACTERS_PER_TOKEN, dtype=np.int32)
    numbers: Lengths = codes[:whole].reshape(-1, _CHARACTERS_PER_TOKEN) @ places
    return numbers
