"""What the checkpoint says about prompts: its vocabulary, special tokens and chat template."""

import contextlib
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from splitserve.config.model_config import UnsupportedModel, read_model_config
from splitserve.errors import BadInput
from splitserve.parsers import Parsers, chat_template, shows_tools


class PromptFormat:
    def __init__(self, folder: Path, parsers: Parsers | None = None) -> None:
        """`parsers` are our router's, and None with Dynamo's own routing."""
        self._template = chat_template(folder)
        self.is_our_router = parsers is not None
        self.parsers = parsers or Parsers()
        self.shows_tools = shows_tools(self._template)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._adds_special_tokens = bool(self._tokenizer.encode("").ids)
        self._vocab_size: int | None = None
        with contextlib.suppress(UnsupportedModel):  # NVIDIA's engines serve more than we can read
            self._vocab_size = read_model_config(folder).vocab_size

    def template_mentions(self, word: str) -> bool:
        """Some models have no template, and Dynamo formats them itself. Then any word passes."""
        return not self._template or word in self._template

    def reads_effort(self, field: str) -> bool:
        """Dynamo also turns a request's effort into the template's switch for thinking."""
        return self.template_mentions(field) or self.template_mentions("thinking")

    def check_token_ids(self, prompt: Any) -> None:
        """Dynamo refuses an id outside the vocabulary too, but gives no cause."""
        if not (self._vocab_size and prompt and isinstance(prompt, list)):
            return
        for ids in prompt if isinstance(prompt[0], list) else [prompt]:
            # Text, or else for Dynamo to refuse.
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                packed = np.asarray(array("q", ids))
                for token_id in (packed.min(), packed.max()):
                    if not 0 <= token_id < self._vocab_size:
                        raise BadInput(
                            f"the prompt has the token id {token_id}, outside the vocabulary "
                            f"of {self._vocab_size}"
                        )

    def count_tokens(self, text: str) -> int:
        """Only the batch calls let other threads run meanwhile."""
        return len(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0])

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """As `/v1/completions` would."""
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return _with_one_bos(encoding)

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0]
        return text

    def spell(self, token_ids: list[int]) -> list[str | None]:
        return [self._tokenizer.id_to_token(each) for each in token_ids]

    def with_special_tokens(self, prompt: Any) -> Any:
        """Text as token ids, if the tokenizer puts a BOS before it. Dynamo would leave that out."""
        texts = prompt if isinstance(prompt, list) else [prompt]
        if not (self._adds_special_tokens and {*map(type, texts)} == {str}):
            return prompt
        batch = [_with_one_bos(each) for each in self._tokenizer.encode_batch_fast(texts)]
        return batch if isinstance(prompt, list) else batch[0]


def _with_one_bos(encoding: Encoding) -> list[int]:
    """Text that is already in the chat format begins with a BOS of its own."""
    ids: list[int] = encoding.ids
    has_two = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[0]
    return ids[1:] if has_two else ids
