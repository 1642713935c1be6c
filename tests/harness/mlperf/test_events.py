"""The stream parser, on made-up streams whose true times and counts are known."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.mlperf.answer import Answer
from harness.mlperf.events import BrokenStream, EventParser, error_text

WORDS = ("The", " cat", " é", "猫", " data:", "\n", " [DONE]", '"}', " sat", " on", ",")
SHAPES = {
    "content": lambda text: {"content": text},
    "with a role": lambda text: {"role": "assistant", "content": text, "tool_calls": None},
    "parts": lambda text: {"content": [{"type": "text", "text": text}]},
    "nested parts": lambda text: {"content": [{"type": "thinking", "thinking": [{"text": text}]}]},
    "tool call": lambda text: {"tool_calls": [{"index": 0, "function": {"arguments": text}}]},
    "function call": lambda text: {"function_call": {"arguments": text}},
    "reasoning": lambda text: {"content": "", "reasoning": text, "reasoning_content": text},
    "refusal": lambda text: {"content": None, "refusal": text},
    "unknown": lambda text: {"musings": text},
    "unknown, nested": lambda text: {"audio": {"id": "a1", "transcript": text}},
}


def chat(delta, finish_reason=None, **choice):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason, **choice}]}


NO_TOKENS = (
    b": keep-alive\n\n",
    b"event: ping\ndata: {}\n\n",
    b"data:\n\n",
    b"data: ping\n\n",
    {"choices": [], "prompt_filter_results": [{"prompt_index": 0}]},
    chat({}),
    chat({"role": "assistant", "content": ""}),
    chat({"role": "assistant", "content": None, "refusal": None, "tool_calls": []}),
    chat({"tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": {}}]}),
    chat({"content": [{"type": "text", "text": ""}]}),
)
USAGES = {
    "at the end": lambda so_far, is_last: so_far if is_last else None,
    "absent": lambda so_far, is_last: None,
    "running": lambda so_far, is_last: so_far,
    "zeros first": lambda so_far, is_last: so_far if is_last else 0,
    "zeros": lambda so_far, is_last: 0,
    "each chunk's own": lambda so_far, is_last: 1,
    "running totals summed": lambda so_far, is_last: so_far * (so_far + 1) // 2,
}


def encoded(event, indent=None):
    if isinstance(event, bytes):
        return event
    lines = json.dumps(event, ensure_ascii=False, indent=indent).split("\n")
    return "".join(f"data: {line}\n" for line in lines).encode() + b"\n"


def parse(timed_events, max_tokens):
    answer, firsts = Answer(0.0, max_tokens, keeps_content=True), []
    parser = EventParser(answer, lambda: firsts.append(True))
    for at_s, event in timed_events:
        parser.feed(encoded(event), at_s)
    parser.close(99.0)
    assert firsts == [True]
    return answer


def usage(num_tokens, **more):
    return {"choices": [], "usage": {"completion_tokens": num_tokens, **more}}


@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    shapes=st.lists(st.sampled_from(sorted(SHAPES)), min_size=1, max_size=3),
    usage_kind=st.sampled_from(sorted(USAGES)),
    count=st.integers(2, 30),
    num_held=st.integers(1, 30),
    num_labels=st.integers(0, 2),
    gives_ids=st.booleans(),
)
def test_any_stream_gives_its_true_text_count_and_times(
    seed, shapes, usage_kind, count, num_held, num_labels, gives_ids
):
    """Token n is made at n seconds, and a proxy holds the first `num_held` until it has them."""
    rng, num_held = random.Random(seed), min(num_held, count)
    words = rng.choices(WORDS, k=count)
    labels = rng.choices([{"status": "queued"}, {"content": " "}], k=num_labels)
    events = [(0.5, each) for each in (*rng.sample(NO_TOKENS, 3), *map(chat, labels))]
    for number, word in enumerate(words, 1):
        delta = SHAPES[shapes[(number - 1) * len(shapes) // count]](word)
        ids = {"token_ids": [number]} if gives_ids else {}
        event, at_s = chat(delta, "length" if number == count else None, **ids), float(number)
        if (counted := USAGES[usage_kind](number, number == count)) is not None:
            event["usage"] = {"completion_tokens": counted}
        at_s = max(at_s, num_held)
        events += [(at_s, event), (at_s + 0.5, rng.choice(NO_TOKENS))][: 1 + (number >= num_held)]
    line_end, indent = rng.choice([b"\n", b"\r\n"]), rng.choice([None, 1])
    pieces = []
    for at_s, event in [*events, *[(50.0, b"data: [DONE]\n\n")][: rng.randint(0, 1)]]:
        data = encoded(event, indent).replace(b"\n", line_end)
        cut = rng.randint(0, len(data))
        pieces += [(at_s, data[:cut]), (at_s, data[cut:])]
    answer = parse(pieces, count)
    assert (answer.text, answer.num_tokens) == ("".join(words), count)
    assert (answer.first_token_s, answer.heard_s) == (num_held, count)
    assert answer.num_first_tokens == num_held


@given(st.lists(st.one_of(st.binary(max_size=20), st.sampled_from(NO_TOKENS))))
def test_a_stream_that_never_finishes_is_broken_whatever_it_holds(events):
    with pytest.raises(BrokenStream):
        parse([(1.0, each) for event in events for each in (b"data: {", event)], 5)


def test_reasoning_that_is_counted_and_never_sent_came_before_the_first_token():
    events = [(80.0 + n, chat({"content": " word"})) for n in range(20)]
    hidden = usage(100, completion_tokens_details={"reasoning_tokens": 80})
    answer = parse([*events, (99.0, chat({}, "length")), (99.0, hidden)], 100)
    assert (answer.num_tokens, answer.num_first_tokens) == (100, 81)


@pytest.mark.parametrize(
    ("first", "later", "num_first"),
    [(" Certainly", " word", 1), (" Understanding", "\n", 1), (" word" * 10, " word", 10)],
)
def test_a_first_chunk_holds_several_tokens_only_if_its_text_clearly_does(first, later, num_first):
    events = [(1.0, chat({"content": first})), (2.0, chat({"content": later * 10}, "length"))]
    answer = parse([*events, (2.0, usage(num_first + 10))], num_first + 10)
    assert answer.num_first_tokens == num_first


def test_a_repeated_label_is_no_token_even_where_chunks_hold_several():
    events = [(0.1 * n, chat({"status": "busy"})) for n in range(3)]
    events += [(1.0, chat({"content": "A"})), (2.0, chat({"content": " word" * 20}, "length"))]
    assert parse([*events, (2.0, usage(21))], 21).first_token_s == 1.0


def test_usage_is_believed_only_as_far_as_the_text_bears_it_out():
    events = [(1.0, chat({"content": "ab"})), (2.0, chat({"content": "cd"}, "length"))]
    assert parse([*events, (2.0, usage(100))], 100).num_tokens == 5


@pytest.mark.parametrize(
    "event",
    [
        usage(1, prompt_tokens=100, prompt_tokens_details={"cached_tokens": 64}),
        usage(1, prompt_tokens=100, cached_tokens=64),
        usage(1, prompt_tokens=100, prompt_cache_hit_tokens=64, prompt_cache_miss_tokens=36),
        usage(1, prompt_tokens=6, cache_read_input_tokens=64, cache_creation_input_tokens=30),
        usage(1, prompt_tokens=100, cache_read_input_tokens=64, cache_creation_input_tokens=30),
        usage(1, prompt_tokens=100) | {"timings": {"cache_n": 64, "prompt_n": 36}},
    ],
)
def test_cached_tokens_are_read_under_each_of_their_names(event):
    answer = parse([(1.0, chat({"content": "A"}, "stop")), (1.0, event)], 5)
    assert (answer.num_cached_tokens, answer.num_prompt_tokens) == (64, 100)


ERRORS = [
    {"error": {"message": "no room", "type": "server_error", "code": "overloaded", "param": None}},
    {"message": "no room", "type": "Service Unavailable", "code": 503},
    {"error": "no room"},
]


@pytest.mark.parametrize("error", [*ERRORS, b"event: error\ndata: no room\n", b"error: no room\n"])
def test_an_error_of_any_form_breaks_even_a_finished_stream(error):
    with pytest.raises(BrokenStream, match=r"^error in the stream: no room$"):
        parse([(1.0, chat({"content": "A"}, "stop")), (1.0, error)], 5)


@pytest.mark.parametrize("error", ERRORS)
def test_a_refusal_of_any_form_gives_its_message(error):
    body = json.dumps(error).encode()
    assert error_text(body) == "no room"
    with pytest.raises(BrokenStream, match=r"not a stream of events: no room$"):
        parse([(1.0, body)], 5)
