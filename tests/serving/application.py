"""What an application does through the `openai` client. Every engine must pass, with SmolLM2."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

PIER = {
    "type": "object",
    "properties": {"pier": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["pier"],
    "additionalProperties": False,
}
TIDE = {"name": "tide", "description": "The time of high tide at a pier", "parameters": PIER}
TOOLS = [{"type": "function", "function": TIDE}]
NAMED = {"type": "function", "function": {"name": "tide"}}
ANIMAL = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "eats": {"type": "array", "items": {"enum": ["grass", "fish"]}, "maxItems": 2},
    },
    "required": ["name", "legs", "eats"],
    "additionalProperties": False,
}
BAD_SCHEMAS = [
    ({"type": "animal"}, "Invalid type: animal"),
    ({"$ref": "#/$defs/animal"}, "does not exist"),
    ({"type": "string", "pattern": "("}, "unclosed group"),
    ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
    ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    ({"anyOf": [{}] * 10_000}, "over 10,000 objects"),
    ({"properties": dict.fromkeys(range(1001), True)}, "over 1,000 keys"),
]


def user(text):
    return {"role": "user", "content": text}


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def answer_of(client, *, stream, **asked):
    """The one choice, put together by the client's own code if it is streamed."""
    if not stream:
        return client.chat.completions.create(**asked).choices[0]
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(stream=True, **asked):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def _earlier_turn(pier, time):
    """So small a model calls a tool by itself only after it has seen it done."""
    function = {"name": "tide", "arguments": json.dumps({"pier": pier})}
    call = {"id": f"call-{pier}", "type": "function", "function": function}
    return [
        user(f"When is high tide at pier {pier}?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": time},
        {"role": "assistant", "content": f"High tide is at {time}."},
    ]


def check_tool_conversation(client, model, *, stream, **options):
    messages = [*_earlier_turn(7, "09:05"), *_earlier_turn(4, "11:50")]
    messages.append(user("When is high tide at pier 2?"))
    asked = {"model": model, "tools": TOOLS, "temperature": 0, "max_tokens": 60, "stream": stream}
    first = answer_of(client, messages=messages, **asked | options)
    [call] = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"pier": 2})
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "14:20"}]
    second = answer_of(client, messages=messages, **asked)
    assert "14:20" in second.message.content
    assert (second.finish_reason, second.message.tool_calls) == ("stop", None)


_STRICT = [{"type": "function", "function": TIDE | {"strict": True}}]
TOOL_CONVERSATIONS = {
    "auto": {"stream": False},
    "auto-streamed": {"stream": True},
    "required-streamed": {"stream": True, "tool_choice": "required", "parallel_tool_calls": False},
    "named": {"stream": False, "tool_choice": NAMED},
    "strict-streamed": {"stream": True, "tools": _STRICT},
    "or-a-format": {"stream": False, "response_format": format_of(ANIMAL)},
}


def check_fifty_answers_fit_a_schema(client, model):
    def ask(seed):
        return answer_of(
            client,
            stream=bool(seed % 2),
            model=model,
            messages=[user("Describe an animal.")],
            response_format=format_of(ANIMAL),
            temperature=1,
            seed=seed,
            max_tokens=200,
        ).message.content

    with ThreadPoolExecutor(13) as threads:
        answers = list(threads.map(ask, range(50)))
    for answer in answers:
        jsonschema.validate(json.loads(answer), ANIMAL)
    assert len(answers) == 50 and len(set(answers)) > 25


def check_three_choices(client, model):
    asked = {"model": model, "messages": [user("Tell a story.")], "max_tokens": 8, "n": 3}
    asked |= {"temperature": 1.5, "seed": 5}
    whole = client.chat.completions.create(**asked)
    texts = [choice.message.content for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == [0, 1, 2] and len(set(texts)) == 3
    alone = client.chat.completions.create(**asked | {"n": 1})
    assert alone.choices[0].message.content == texts[0]
    assert whole.usage.prompt_tokens == alone.usage.prompt_tokens
    assert whole.usage.completion_tokens == 3 * 8
    streamed = ["", "", ""]
    for chunk in client.chat.completions.create(stream=True, **asked):
        for choice in chunk.choices:
            streamed[choice.index] += choice.delta.content or ""
    assert streamed == texts


def check_logprobs(client, model, folder):
    """Returns the largest difference from transformers in fp32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [user("Why is the sky blue?")]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text)
    asked = {"model": model, "max_tokens": 12, "temperature": 0.8, "seed": 1}
    asked["frequency_penalty"] = 0.5  # neither it nor the temperature enters a log-probability
    chat = answer_of(client, stream=True, messages=messages, logprobs=True, top_logprobs=5, **asked)
    entries = chat.logprobs.content
    ids = [entry.token_id for entry in entries]
    assert len(ids) == 12 and tokenizer.decode(ids) == chat.message.content
    with torch.inference_mode():
        logits = reference(torch.tensor([prompt + ids[:-1]])).logits[0, -len(ids) :]
    plain = client.completions.create(prompt=prompt, logprobs=5, **asked).choices[0].logprobs
    errors = []
    for place, (entry, expected) in enumerate(zip(entries, logits.log_softmax(-1), strict=True)):
        errors.append(entry.logprob - expected[entry.token_id].item())
        errors.append(plain.token_logprobs[place] - expected[entry.token_id].item())
        found = {each.token: each.logprob for each in entry.top_logprobs}
        for logprob, token_id in zip(*expected.topk(5), strict=True):
            token = tokenizer.decode(token_id)
            errors += [each[token] - logprob.item() for each in (found, plain.top_logprobs[place])]
    return max(map(abs, errors))


def check_penalties_and_least_length(client, model):
    def text(**options):
        asked = {"model": model, "prompt": "1, 2, 3,", "max_tokens": 16, "temperature": 0}
        return client.completions.create(**asked, extra_body=options).choices[0].text

    assert text() == text(temperature=2, min_p=1) and text().startswith(" 4, 5, 6, 7, 8,")
    for name in ("frequency_penalty", "repetition_penalty"):
        assert text(**{name: 2}).count(",") < text().count(",")
    assert text(prompt="I", presence_penalty=-2) != text(prompt="I")
    asked = {"model": model, "messages": [user("What is the capital of France?")], "temperature": 0}
    lengths = [
        client.chat.completions.create(**asked, max_tokens=15, extra_body=options).usage
        for options in ({}, {"min_tokens": 14})
    ]
    assert lengths[0].completion_tokens < 14 < lengths[1].completion_tokens


def check_bad_schemas(client, model):
    for schema, cause in BAD_SCHEMAS:
        with pytest.raises(openai.BadRequestError, match=cause):
            client.chat.completions.create(
                model=model, messages=[user("Hi")], response_format=format_of(schema), stream=True
            )


def check_cut_calls(client, model):
    messages = [*_earlier_turn(7, "09:05"), *_earlier_turn(4, "11:50")]
    messages.append(user("When is high tide at pier 2?"))
    asked = {"model": model, "messages": messages, "tools": _STRICT, "temperature": 0}
    found = []
    for max_tokens in range(8, 34, 2):
        answer = answer_of(client, stream=max_tokens % 4 == 0, max_tokens=max_tokens, **asked)
        calls = [each.function for each in answer.message.tool_calls or ()]
        found.append([(each.name, json.loads(each.arguments)) for each in calls])
    whole = [("tide", {"pier": 2})]
    assert (found[0], found[-1]) == ([], whole) and all(each in ([], whole) for each in found)


def check_references(client, model):
    def parameters(reference, **more):
        properties = {"a": {"const": 1}, "unit": {"$ref": reference}}
        fixed = {"type": "object", "required": ["a", "unit"], "additionalProperties": False}
        return fixed | {"properties": properties} | more

    celsius, knots = {"Unit": {"enum": ["celsius"]}}, {"Unit": {"enum": ["knots"]}}
    identified = {"$id": "https://example.com/oven", "$defs": celsius}
    for schemas in (
        [parameters("#/definitions/Unit", definitions=celsius)],
        [parameters("#/$defs/Unit", **{"$defs": each}) for each in (celsius, knots)],
        [parameters("#/properties/a")],
        [parameters("https://example.com/oven#/$defs/Unit", **identified)],
    ):
        named = {f"set{index}": schema for index, schema in enumerate(schemas)}
        functions = [{"name": name, "parameters": schema} for name, schema in named.items()]
        for seed in range(2 * len(schemas) - 1):
            answer = answer_of(
                client,
                stream=False,
                model=model,
                messages=[user("Set the oven.")],
                tools=[{"type": "function", "function": each} for each in functions],
                tool_choice="required",
                parallel_tool_calls=False,
                temperature=2,
                seed=seed,
                max_tokens=60,
            )
            call = answer.message.tool_calls[0].function
            jsonschema.validate(json.loads(call.arguments), named[call.name])
