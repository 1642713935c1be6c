"""From a row's cells to its prompt: token ids, or a conversation that is still to be tokenized."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

import numpy as np

from harness.text_file import normalized
from harness.workload.columns import STRUCTURED_NAMES, Batch, Column, Field, plain_name
from harness.workload.context import MAX_TOKENS
from harness.workload.limits import (
    MAX_CHARACTERS,
    MAX_MESSAGES,
    MAX_PROMPTS,
    MAX_TOKEN_IDS,
    check_limit,
)
from harness.workload.messages import chat_of, text_in, tools_of
from harness.workload.workload import Lengths

Chat = list[dict[str, Any]]  # the first message also has the `tools`, if there are any
Prompt = Lengths | str | Chat  # token ids, one user's words, or messages

_NO_PROMPT = np.empty(0, np.int32)
_HALF_AN_EMOJI = re.compile("[\ud800-\udfff]")  # JSON can spell one, and no tokenizer takes it
_MOST_PYTHON = 2_000_000  # characters: its parser takes hundreds of bytes for each
_EXPECTED = "where text, chat messages or token ids should be"


class PromptReader:
    def __init__(self) -> None:
        self.prompts: list[Prompt] = []
        self.references: list[str | None] = []
        self._num_characters = 0
        self._num_messages = 0
        self._num_token_ids = 0

    def add(self, batch: Batch) -> None:
        column = batch[Field.PROMPT]
        check_limit(len(self.prompts) + len(column.cells), MAX_PROMPTS, "prompts")
        if not self.prompts and all(map(_is_number, column.cells)):
            flags = f"--column prompt_tokens={column.name} --column output_tokens=NAME"
            raise column.refusal(0, f"and holds only numbers: if they are lengths, add {flags}")
        structured = plain_name(column.name.rpartition(".")[2]) in STRUCTURED_NAMES
        for index, cell in enumerate(column.cells):
            if structured and isinstance(cell, str):
                cell = _parse_list(cell)
            prompt = self._with_tools(self._prompt(cell, batch, index), batch, index)
            reference = self._optional_text(batch, Field.REFERENCE, index)
            if isinstance(prompt, list):
                if prompt and prompt[-1]["role"] == "assistant":
                    answer = prompt.pop()["content"]
                    reference = reference or answer
                if not any(message["content"] for message in prompt):
                    prompt = _NO_PROMPT  # usual in ShareGPT; it is counted and left out
            self.prompts.append(prompt)
            self.references.append(reference or None)

    def _prompt(self, cell: Any, batch: Batch, index: int) -> Prompt:
        column = batch[Field.PROMPT]
        if isinstance(cell, list | tuple | np.ndarray):
            if not len(cell):
                return _NO_PROMPT
            if isinstance(cell[0], dict):
                chat = self._chat(cell, column, index)
                return (
                    chat
                    if chat and chat[0]["role"] == "system"
                    else self._system(batch, index) + chat
                )
            if plain_name(column.name) != "turns":
                return self._token_ids(cell, column, index)
            cell = cell[0]  # later turns follow answers that the file does not have
        text = self._text(cell, column, index)
        if not text.strip():
            raise column.refusal(index, _EXPECTED)
        context = self._optional_text(batch, Field.CONTEXT, index)
        # A column named `prompt` is often the instruction and its input, put together already.
        if context and not (plain_name(column.name) == "prompt" and context in text):
            text = f"{text.strip()}\n\n{context}"
        system = self._system(batch, index)
        return [*system, {"role": "user", "content": text.strip()}] if system else text

    def _system(self, batch: Batch, index: int) -> Chat:
        content = self._optional_text(batch, Field.SYSTEM, index)
        return [{"role": "system", "content": content}] if content else []

    def _chat(self, cell: Any, column: Column, index: int) -> Chat:
        self._num_messages += len(cell)
        check_limit(self._num_messages, MAX_MESSAGES, "messages")
        try:
            chat = chat_of(cell)
        except ValueError as error:
            raise column.refusal(index, f"but {error}") from error
        for message in chat:
            message["content"] = self._text(message["content"], column, index).strip()
            if calls := message.get("tool_calls"):
                message["tool_calls"] = self._checked(calls, column, index)
        return chat

    def _with_tools(self, prompt: Prompt, batch: Batch, index: int) -> Prompt:
        cell = batch[Field.TOOLS].cells[index] if Field.TOOLS in batch else None
        cell = _parse_list(cell) if isinstance(cell, str) else cell
        if not isinstance(cell, list) or isinstance(prompt, np.ndarray) or not prompt:
            return prompt
        try:
            tools = self._checked(tools_of(cell), batch[Field.TOOLS], index)
        except ValueError as error:
            raise batch[Field.TOOLS].refusal(index, f"but {error}") from error
        if not tools:
            return prompt
        chat = [{"role": "user", "content": prompt.strip()}] if isinstance(prompt, str) else prompt
        return [chat[0] | {"tools": tools}, *chat[1:]]

    def _checked(self, objects: Chat, column: Column, index: int) -> Chat:
        """Their text counts toward the limit, and a tokenizer must be able to take it."""
        text = json.dumps(objects, ensure_ascii=False)
        self._text(text, column, index)
        return list(json.loads(_HALF_AN_EMOJI.sub("\ufffd", text)))

    def _token_ids(self, cell: Any, column: Column, index: int) -> Lengths:
        self._num_token_ids += len(cell)
        check_limit(self._num_token_ids, MAX_TOKEN_IDS, "token ids")
        try:
            if np.ndim(cell[0]) == 0:
                ids = np.fromiter(cell, np.float64, len(cell))
                if ((ids >= 0) & (ids < MAX_TOKENS) & (ids == np.rint(ids))).all():
                    return ids.astype(np.int32)
        except (TypeError, ValueError, OverflowError):
            pass
        raise column.refusal(index, "but a list must hold chat messages, or whole token ids")

    def _optional_text(self, batch: Batch, field: Field, index: int) -> str:
        if field not in batch:
            return ""
        cell = batch[field].cells[index]
        if field is Field.SYSTEM and isinstance(cell, list):  # Anthropic's blocks
            with suppress(ValueError):
                cell = text_in(cell)
        if isinstance(cell, list):  # several accepted answers
            cell = cell[0] if cell else None
        if cell is None or (isinstance(cell, float) and np.isnan(cell)):
            return ""
        text = str(cell) if isinstance(cell, int | float) else cell
        return self._text(text, batch[field], index).strip()

    def _text(self, cell: Any, column: Column, index: int) -> str:
        if not isinstance(cell, str):
            raise column.refusal(index, _EXPECTED)
        self._num_characters += len(cell)
        check_limit(self._num_characters, MAX_CHARACTERS, "characters of text")
        whole = _HALF_AN_EMOJI.sub("\ufffd", cell)
        return normalized("NFC", whole).replace("\0", "")


def plain_text(prompt: str | Chat) -> str:
    """About what a chat template makes of it."""
    if isinstance(prompt, str):
        return prompt.strip()
    parts = (message.get(key) for message in prompt for key in ("tools", "content", "tool_calls"))
    texts = (json.dumps(p, ensure_ascii=False) if isinstance(p, list) else p for p in parts)
    return " ".join(text for text in texts if text is not None).strip()


def _is_number(cell: Any) -> bool:
    return isinstance(cell, int | float) or (isinstance(cell, str) and cell.strip().isdigit())


def _parse_list(text: str) -> Any:
    """A list that a CSV cell holds, as JSON or as pandas prints it."""
    for parse in (json.loads, ast.literal_eval) if len(text) <= _MOST_PYTHON else (json.loads,):
        try:
            return parse(text) if text.lstrip().startswith("[") else text
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return None
