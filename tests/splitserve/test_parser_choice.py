import json

import pytest
from dynamo._core import get_reasoning_parser_names, get_tool_parser_names

from splitserve import parsers
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.parsers import Parsers, check_parsers, parsers_for, parsers_of
from tests.deploy.deployments import deployment_of

TOOLS = "{%- if tools %}{{ tools | tojson }}{% endif %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TOOLS + "<tool_call>{json}</tool_call>", Parsers("hermes")),
        (TOOLS + "<tool_call> </think>", Parsers("hermes", "qwen3")),
        (TOOLS + "<tool_call><function=f>", Parsers("qwen3_coder")),
        (TOOLS + "Environment: ipython<|python_tag|>", Parsers("llama3_json")),
        (TOOLS + "<|start|>assistant<|channel|>", Parsers("harmony", "gpt_oss")),
        (TOOLS + "Call a tool in a way of your own", Parsers()),
        ("{{ messages }} You have no tools.", Parsers("hermes")),
    ],
)
def test_the_parsers_follow_the_templates_format(tmp_path, template, expected):
    (tmp_path / "chat_template.jinja").write_text(template)
    (tmp_path / "config.json").write_text("{}")
    assert parsers_for(tmp_path) == expected


@pytest.mark.parametrize(
    ("model_type", "template", "name"),
    [
        ("deepseek_v32", "", "deepseek_v3_2"),
        ("deepseek_v41", "", "deepseek_v41"),
        ("deepseek_v4", "", "deepseek_v4"),
        ("minimax_m3_vl", TOOLS + "<tool_call>", "minimax_m3"),
        ("gemma4", TOOLS + "<|tool_call>", "gemma4"),
    ],
)
def test_a_family_with_a_format_of_its_own_goes_by_its_type(tmp_path, model_type, template, name):
    (tmp_path / "chat_template.jinja").write_text(template)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert parsers_for(tmp_path) == Parsers(name, name)


def test_dynamo_has_every_parser_that_can_be_chosen():
    both = set(parsers._BY_MODEL_TYPE.values())
    assert {row[0] for row in parsers._TOOL_CALL_MARKS} | both <= set(get_tool_parser_names())
    assert {row[0] for row in parsers._REASONING_MARKS} | both <= set(get_reasoning_parser_names())


def test_the_spec_overrides_the_choice(tiny_model):
    keys = {"tool_call_parser": "none", "reasoning_parser": "granite"}
    deployment = deployment_of("1A", checkpoint=str(tiny_model), **keys)
    assert parsers_of(deployment) == Parsers(None, "granite")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tool_call_parser": "hermez"}, "--tool-call-parser hermez: choose none, .*hermes"),
        ({"reasoning_parser": "hermes"}, "--reasoning-parser hermes: choose none, .*qwen3"),
        ({"reasoning_parser": "qwen3", "router": "dynamo"}, "needs our router"),
    ],
)
def test_a_parser_that_would_not_be_used_is_refused(keys, message):
    with pytest.raises(BadInput, match=message):
        check_parsers(Spec(**keys))


def test_the_names_that_are_accepted_are_dynamos():
    from dynamo import _core

    assert {kind: names.split() for kind, names in parsers.DYNAMOS_PARSERS.items()} == {
        "tool-call": sorted(_core.get_tool_parser_names()),
        "reasoning": sorted(_core.get_reasoning_parser_names()),
    }
