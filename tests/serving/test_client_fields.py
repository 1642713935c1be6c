"""Every parameter of the `openai` client is obeyed, a mere label, or refused by name."""

import anthropic
import openai
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params

from tests.serving.agents import anthropic_beside
from tests.serving.application import user

# Other tests show what these do.
OBEYED = {
    *("model", "messages", "prompt", "max_tokens", "max_completion_tokens", "stop", "seed", "n"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "stream_options"),
    *("logprobs", "top_logprobs", "response_format", "tools", "tool_choice", "parallel_tool_calls"),
}
LABELS = {"user": "u", "metadata": {"a": "b"}, "safety_identifier": "s", "prompt_cache_key": "k"}
REFUSED = {
    "audio": {"voice": "ash", "format": "wav"},
    "best_of": 2,
    "echo": True,
    "function_call": "auto",
    "functions": [{"name": "f"}],
    "logit_bias": {"5": 1},
    "modalities": ["audio"],
    "moderation": {"model": "m"},
    "prediction": {"type": "content", "content": "x"},
    "prompt_cache_options": {"mode": "explicit"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "low",  # this model's template has no use for it
    "service_tier": "flex",
    "store": True,
    "suffix": "x",
    "verbosity": "low",
    "web_search_options": {},
}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
PART = {"type": "text", "text": "Hi"}


@pytest.fixture
def client(split):
    with openai.OpenAI(base_url=f"{split.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_no_parameter_is_ignored(client, split, route):
    create, params, asked = {
        "chat": (client.chat.completions.create, chat_params, {"messages": [user("Hi")]}),
        "completions": (client.completions.create, completion_create_params, {"prompt": "Hi"}),
    }[route]
    asked |= {"model": split.spec.model, "max_tokens": 3, "temperature": 0}
    plain = create(**asked).choices
    for name in params.CompletionCreateParamsBase.__annotations__.keys() - OBEYED:
        if name in LABELS:
            assert create(**asked, **{name: LABELS[name]}).choices == plain
        else:
            with pytest.raises(openai.BadRequestError, match=name):
                create(**asked, **{name: REFUSED[name]})


@pytest.mark.parametrize(
    ("message", "usual"),
    [
        ({"role": "developer", "content": [PART]}, {"role": "system", "content": "Hi"}),
        ({"role": "user", "content": []}, user("")),
        ({"role": "assistant", "refusal": "Hi"}, {"role": "assistant", "content": "Hi"}),
        (
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "Hi"}]},
            {"role": "assistant", "content": "Hi"},
        ),
        (
            {"role": "assistant", "function_call": CALL["function"]},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
        ),
        (
            {"role": "function", "name": "f", "content": "Hi"},
            {"role": "tool", "tool_call_id": "1", "content": [PART]},
        ),
    ],
)
def test_each_form_of_a_message_gives_the_prompt_of_the_usual_form(client, split, message, usual):
    def answer(first):
        found = client.chat.completions.create(
            model=split.spec.model, messages=[first, user("Well?")], max_tokens=4, temperature=0
        )
        return found.usage.prompt_tokens, found.choices

    assert answer(message) == answer(usual)


def test_what_a_coding_agent_adds_to_a_response_changes_nothing(client, split):
    asked = {"model": split.spec.model, "input": "Hi", "max_output_tokens": 4, "temperature": 0}
    added = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    added |= {"reasoning": {"summary": "auto"}, "extra_body": {"client_metadata": {"window": "1"}}}
    plain = client.responses.create(**asked)
    assert client.responses.create(**asked, **added).output_text == plain.output_text
    echoed = [user("Hi"), *(item.model_dump() for item in plain.output), user("Go on")]
    assert client.responses.create(**asked | {"input": echoed}).usage.output_tokens


@pytest.mark.parametrize("arguments", ['{"a": 1}', '{"path": "/srv', ""])
def test_a_client_may_echo_whatever_it_was_sent(client, split, arguments):
    """With every null, the fields of other servers, and a streamed call that was cut short."""
    asked = {"model": split.spec.model, "max_tokens": 2}
    sent = client.chat.completions.create(messages=[user("Hi")], **asked).choices[0].message
    call = CALL | {"index": 0, "function": {"name": "f", "arguments": arguments, "parsed": None}}
    others = {"annotations": [], "reasoning": "So", "provider_specific_fields": {"refusal": None}}
    echoed = sent.model_dump() | others | {"tool_calls": [call]}
    messages = [user("Hi"), echoed, {"role": "tool", "tool_call_id": "1", "content": "x"}]
    assert client.chat.completions.create(messages=messages, **asked).usage.completion_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause", "code"),
    [
        ({"logit_bias": {"5": 3}}, "logit_bias", None),  # the gate's
        ({"temperature": 9}, "emperature", None),  # Dynamo's
        ({"min_tokens": 9, "max_tokens": 2}, "min_tokens", None),  # the router's
        ({"guided_grammar": "root"}, "guided_grammar", None),  # a worker's
        ({"model": "another"}, "not found", "model_not_found"),
        ({"max_tokens": 32_000}, "maximum context length is", "context_length_exceeded"),
        ({"messages": [user("1" * 9000)]}, "maximum context length", "context_length_exceeded"),
    ],
)
def test_a_refusal_has_openais_form_whoever_made_it(client, split, fields, cause, code, stream):
    with pytest.raises(openai.APIStatusError) as refused:
        client.chat.completions.create(
            model=split.spec.model, messages=[user("Hi")], stream=stream, extra_body=fields
        )
    [(key, error)] = refused.value.response.json().items()
    assert (key, error.keys()) == ("error", {"message", "type", "param", "code"})
    assert cause in error["message"] and refused.value.code == code


@pytest.mark.parametrize(
    ("text", "max_tokens", "words"),
    [
        ("1" * 9000, 1, r"prompt is too long: 90\d\d tokens > \d+ maximum"),
        ("Hi", 32_000, r"input length and `max_tokens` exceed context limit: \d+ \+ 32000 > \d+"),
    ],
    ids=["prompt", "answer"],
)
def test_a_full_context_is_told_in_anthropics_words(client, split, text, max_tokens, words):
    api = anthropic_beside(client).messages
    asked = {"model": split.spec.model, "messages": [user(text)]}
    with pytest.raises(anthropic.BadRequestError, match=words):
        api.create(**asked, max_tokens=max_tokens, stream=True)
    computed = split.status().router.completed
    assert api.count_tokens(**asked).input_tokens > len(text)
    assert split.status().router.completed == computed


def test_tokenize_renders_a_chat_as_it_is_served(client, split):
    def rendered(*messages, **fields):
        body = {"messages": messages} | fields
        tokens = client.post(f"{split.url}/tokenize", body=body, cast_to=object)["tokens"]
        return client.post(f"{split.url}/detokenize", body={"tokens": tokens}, cast_to=object)[
            "prompt"
        ]

    assert rendered(user("Hi")) == "user: Hi\nassistant:"
    assert rendered(user("Hi"), add_generation_prompt=False) == "user: Hi\n"
