"""The most tokens that a request may have, and what to tell a user whose request has more."""

import msgspec

from harness.models import config_of
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

MAX_TOKENS = 2**24


class Context(msgspec.Struct, frozen=True):
    num_tokens: int
    described: str
    adjustable: bool = False  # set by the user, below what the model can hold

    def check(self, what: str, prompt_len: int, output_len: int) -> None:
        if prompt_len + output_len <= self.num_tokens:
            return
        remedies = [f"raise --max-seq-len to {prompt_len + output_len}"] if self.adjustable else []
        if prompt_len < self.num_tokens:
            remedies.append(f"set --max-output-tokens to {self.num_tokens - prompt_len}")
        raise BadInput(
            f"{what} needs {prompt_len:,} tokens of prompt and {output_len:,} of answer, "
            f"more than {self.described}: {', or '.join([*remedies, 'use shorter prompts'])}"
        )


def context_of(spec: Spec) -> Context:
    try:
        limit = config_of(spec).max_position_embeddings
        model = Context(limit, f"{spec.model}'s context of {limit:,} tokens")
    except UnsupportedModel:  # TensorRT-LLM may serve it all the same
        model = Context(MAX_TOKENS, f"the limit of {MAX_TOKENS:,} tokens")
    if spec.max_seq_len and spec.max_seq_len < model.num_tokens:
        return Context(spec.max_seq_len, f"--max-seq-len {spec.max_seq_len}", adjustable=True)
    return model
