import pytest

from router.tool_calls import tool_call_parser


@pytest.mark.parametrize(
    ("template", "parser"),
    [
        ("{% if tools %}<tool_call>{json}</tool_call>{% endif %}", "hermes"),
        ("{% if tools %}<tool_call><function=f>{% endif %}", None),
        ("{% if tools %}Environment: ipython<|python_tag|>{% endif %}", None),
        ("{{ messages }}", None),
    ],
)
def test_the_parser_follows_the_templates_format(template, parser):
    assert tool_call_parser(template) == parser
