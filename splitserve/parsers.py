"""Which of Dynamo's parsers find a model's tool calls and reasoning, by its chat template."""

import re
from pathlib import Path

import msgspec

from splitserve.config.deployment import Deployment
from splitserve.config.model_config import read_json_object
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

HERMES = "hermes"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"  # of Hermes's format
_OFF = "none"
# Written out for `deploy` on a machine without Dynamo. A test holds them equal to Dynamo's.
DYNAMOS_PARSERS = {
    "tool-call": (
        "deepseek-v4 deepseek_v3 deepseek_v3_1 deepseek_v3_2 deepseek_v4 deepseek_v41 deepseekv4 "
        "default gemma-4 gemma4 glm45 glm47 harmony hermes inkling jamba kimi-k3 kimi_k2 kimi_k25 "
        "kimi_k3 llama3_json minimax-m3 minimax-m3-nom minimax_m2 minimax_m3 minimax_m3_nom "
        "mistral muse muse_glimmer nemotron_deci nemotron_nano phi4 pythonic qwen25 qwen3 "
        "qwen3_coder"
    ),
    "reasoning": (
        "basic deepseek-v4 deepseek_r1 deepseek_v3 deepseek_v3_1 deepseek_v3_2 deepseek_v4 "
        "deepseek_v41 deepseekv4 gemma-4 gemma4 glm45 glm47 gpt_oss granite inkling kimi kimi-k3 "
        "kimi_k2 kimi_k25 kimi_k3 minimax-m3 minimax_append_think minimax_m2 minimax_m3 mistral "
        "muse muse_glimmer nemotron3 nemotron_deci nemotron_nano nemotron_v3 qwen3 qwen3_coder "
        "step3"
    ),
}

# The parsers that can make up a call. For those of JSON, see `router/call_guard.py`.
TAGGED_PARSERS = (HERMES, "qwen25")
JSON_PARSERS = (
    *TAGGED_PARSERS,
    "default",
    "jamba",
    "llama3_json",
    "mistral",
    "nemotron_deci",
    "phi4",
)
# This one closes a cut call too, unless the frontend is told to use its second version.
NEEDS_VERSION_2 = "qwen3_coder"
_SAME_FORMAT: dict[str | None, str] = {"nemotron_nano": NEEDS_VERSION_2}  # which has no second

# A parser, and the marks that a template in its format holds. The first to match is chosen.
_TOOL_CALL_MARKS = (
    ("harmony", "<|channel|>"),  # gpt-oss
    ("deepseek_v3", "<\uff5ctool\u2581calls\u2581begin\uff5c>", "```json"),
    ("deepseek_v3_1", "<\uff5ctool\u2581calls\u2581begin\uff5c>"),
    ("kimi_k2", "<|tool_calls_section_begin|>"),
    ("minimax_m2", "<minimax:tool_call>"),
    ("glm47", "<tool_call>", "<arg_key>"),
    ("qwen3_coder", "<tool_call>", "<function="),
    (HERMES, "<tool_call>"),  # Qwen2.5, Qwen3
    ("mistral", "[TOOL_CALLS]"),
    ("nemotron_deci", "<TOOLCALL>"),
    ("pythonic", "<|python_start|>"),  # Llama 4
    ("llama3_json", "Environment: ipython"),
)
_REASONING_MARKS = (
    ("gpt_oss", "<|channel|>"),
    ("mistral", "[THINK]"),
    ("qwen3", "</think>"),  # it also reads a thought that the template has opened, as R1's does
    ("qwen3", "<think>"),
)
# Families whose format is their own, and may have no template: Dynamo then formats them itself.
# Both parsers go by the name given here for the start of a `model_type`.
_BY_MODEL_TYPE = {
    "deepseek_v32": "deepseek_v3_2",
    "deepseek_v41": "deepseek_v41",
    "deepseek_v4": "deepseek_v4",
    "gemma4": "gemma4",
    "kimi_k3": "kimi_k3",
    "minimax_m3": "minimax_m3",
}


class Parsers(msgspec.Struct, frozen=True):
    tool_call: str | None = None
    reasoning: str | None = None


def parsers_of(deployment: Deployment) -> Parsers:
    """What our router tells Dynamo's frontend to use."""
    usual = parsers_for(Path(deployment.checkpoint))
    tool_call = deployment.tool_call_parser or usual.tool_call
    tool_call = _SAME_FORMAT.get(tool_call, tool_call)
    reasoning = deployment.reasoning_parser or usual.reasoning
    return Parsers(*(None if name == _OFF else name for name in (tool_call, reasoning)))


def parsers_for(folder: Path) -> Parsers:
    """A template that has no tools gets them from `router/http/tools.py`, in Hermes's format."""
    family = str(read_json_object(folder / "config.json").get("model_type"))
    name = next((name for start, name in _BY_MODEL_TYPE.items() if family.startswith(start)), None)
    if name or not (template := chat_template(folder)):
        return Parsers(name, name)
    tool_call = _first_match(_TOOL_CALL_MARKS, template) if shows_tools(template) else HERMES
    return Parsers(tool_call, _first_match(_REASONING_MARKS, template))


def check_parsers(spec: Spec) -> None:
    for kind, name in (("tool-call", spec.tool_call_parser), ("reasoning", spec.reasoning_parser)):
        if name in (None, _OFF):
            continue
        if spec.router == "dynamo":
            raise BadInput(f"--{kind}-parser needs our router: leave out --router dynamo")
        if name not in (known := DYNAMOS_PARSERS[kind].split()):
            raise BadInput(f"--{kind}-parser {name}: choose {_OFF}, {', '.join(known)}")


def chat_template(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8")
    if (path := folder / "tokenizer_config.json").is_file():
        return str(read_json_object(path).get("chat_template") or "")
    return ""


def shows_tools(template: str) -> bool:
    """Whether its code, and not only its text, names the variable. Dynamo's own formats do."""
    return not template or bool(re.search(r"\{[{%][^}]*\btools\b", template))


def _first_match(table: tuple[tuple[str, ...], ...], template: str) -> str | None:
    return next((name for name, *marks in table if all(mark in template for mark in marks)), None)
