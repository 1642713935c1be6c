"""Which of Dynamo's parsers finds a model's tool calls, judged by its chat template."""

import json
from pathlib import Path

# Formats that open with `<tool_call>` too, but hold no JSON.
_NOT_HERMES = ("<function=", "<arg_key>")


def chat_template(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8")
    if (path := folder / "tokenizer_config.json").is_file():
        return str(json.loads(path.read_bytes()).get("chat_template") or "")
    return ""


def tool_call_parser(template: str) -> str | None:
    """None if the template shows the model no tools, or asks for calls in another format."""
    if "tools" not in template:
        return None
    if "<tool_call>" in template and not any(mark in template for mark in _NOT_HERMES):
        return "hermes"  # Qwen2.5, Qwen3, Hermes
    return None
