"""From a row's cells to its prompt: token ids, or a conversation that is still to be tokenized."""

import ast
import json
import re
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
from harness.workload.workload import Lengths
from splitserve.files import check_depth

Chat = list[dict[str, Any]]
Prompt = Lengths | str | Chat  # token ids, one user's words, or messages

_ROLES = {
    spelling: spellings[0]
    for spellings in (
        ("system", "developer"),
        ("user", "human", "prompter"),
        ("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"),
        ("tool", "function", "ipython", "observation"),
    )
    for spelling in spellings
}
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
            prompt = self._prompt(cell, batch, index)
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
                self._num_messages += len(cell)
                check_limit(self._num_messages, MAX_MESSAGES, "messages")
                chat = [self._message(each, column, index) for each in cell]
                return chat if chat[0]["role"] == "system" else self._system(batch, index) + chat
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

    def _message(self, message: Any, column: Column, index: int) -> dict[str, Any]:
        """OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""
        keys = {str(k).lower(): v for k, v in message.items()} if isinstance(message, dict) else {}
        role, content = keys.get("role", keys.get("from")), keys.get("content", keys.get("value"))
        calls = keys.get("tool_calls")
        if content is None and (calls is not None or role == "assistant"):
            content = ""
        if isinstance(content, list):
            content = [part.get("text") if isinstance(part, dict) else part for part in content]
            if all(isinstance(part, str) for part in content):
                content = "\n".join(content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise column.refusal(index, "but each message needs a role, and content that is text")
        if plain_name(role) not in _ROLES:
            why = (
                f"but the role {role[:40]!r} is none of {', '.join(dict.fromkeys(_ROLES.values()))}"
            )
            raise column.refusal(index, why)
        text = self._text(content, column, index).strip()
        tool_use = {"tool_call_id": keys["tool_call_id"]} if keys.get("tool_call_id") else {}
        if isinstance(calls, list) and calls:
            tool_use["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        if tool_use:
            try:
                check_depth(tool_use)
            except ValueError as error:
                raise column.refusal(index, f"but {error}") from error
            self._text(json.dumps(tool_use, default=str), column, index)  # counts toward the limit
        return {"role": _ROLES[plain_name(role)], "content": text, **tool_use}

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


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's API has a call's arguments as JSON text, and chat templates expect an object."""
    try:
        function = call["function"]
        return call | {"function": function | {"arguments": json.loads(function["arguments"])}}
    except (KeyError, TypeError, ValueError, RecursionError):
        return call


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
