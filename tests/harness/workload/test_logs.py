"""Logs as tools write them. Each form follows its tool's source, at the version in its name."""

import json
from itertools import chain
from pathlib import Path

import pandas as pd
import pytest

from harness.workload.load import load_workload
from harness.workload.tokenizer import Tokenizer
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

LOGS = Path(__file__).with_name("logs")


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


# One session: the prompt, what a cache held of it, the answer, and its start and end in seconds.
TURNS = [(100, 0, 10, 0, 2), (150, 96, 20, 9, 10)]
EPOCH_S = 1_780_000_000


def each(form):
    return [form(*turn) for turn in TURNS]


def ns(seconds):
    return (EPOCH_S + seconds) * 10**9


def iso(seconds):
    return f"2026-05-11T09:00:{seconds:02}.000Z"


def anthropic(prompt, cached, answer, *_):
    written = {"cache_creation_input_tokens": prompt - cached - 3}
    details = {"cache_creation": {"ephemeral_5m_input_tokens": prompt - cached - 3}}
    own = {"input_tokens": 3, "cache_read_input_tokens": cached, "output_tokens": answer}
    return {"usage": own | written | details}


def openai(prompt, cached, answer, *_):
    totals = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
    return {"usage": totals | {"prompt_tokens_details": {"cached_tokens": cached}}}


def responses(prompt, cached, answer, *_):
    details = {"input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 4}}
    usage = {"input_tokens": prompt, "output_tokens": answer} | details
    return {"output": [{"type": "message"}], "text": {"format": {"type": "text"}}, "usage": usage}


def aiperf(prompt, _, answer, start, end):
    ids = {"x_correlation_id": "run 1", "conversation_id": f"any {start}"}
    metrics = {"input_sequence_length": prompt, "output_sequence_length": answer}
    return {
        "metadata": ids | {"request_start_ns": ns(start), "request_end_ns": ns(end)},
        "metrics": {name: {"value": n, "unit": "tokens"} for name, n in metrics.items()},
        "error": None,
    }


def guidellm(prompt, cached, answer, start, end):
    times = {"request_start_time": EPOCH_S + start, "request_end_time": EPOCH_S + end}
    lengths = {"prompt_tokens": prompt, "cached_tokens": cached, "output_tokens": answer}
    return times | lengths | {"info": {"conversation_id": "c"}, "tokens_per_second": 3.5}


def span(prompt, cached, answer, start, end, operation="chat"):
    values = {
        "operation.name": {"stringValue": operation},
        "conversation.id": {"stringValue": "c"},
        "usage.input_tokens": {"intValue": str(prompt)},
        "usage.cache_read.input_tokens": {"intValue": str(cached)},
        "usage.output_tokens": {"intValue": str(answer)},
    }
    attributes = [{"key": f"gen_ai.{key}", "value": value} for key, value in values.items()]
    times = {"startTimeUnixNano": str(ns(start)), "endTimeUnixNano": str(ns(end))}
    return times | {"attributes": attributes}


def litellm(prompt, _, answer, start, end):
    lengths = {
        "total_tokens": prompt + answer,
        "prompt_tokens": prompt,
        "completion_tokens": answer,
    }
    times = {"startTime": iso(start), "endTime": iso(end)}
    return lengths | times | {"cache_hit": "False", "session_id": "s", "messages": "{}"}


def claude_code(prompt, cached, answer, start, end, **more):
    line = {"parentUuid": None, "sessionId": "s", "isSidechain": False} | more
    result = {"toolUseResult": {"prompt": "Look", "usage": {"input_tokens": 9, "output_tokens": 9}}}
    blocks = [{"id": f"msg_{start}"} | anthropic(prompt, cached, n) for n in (1, answer)]
    return [
        line | result | {"type": "user", "timestamp": iso(start)},
        *(line | {"type": "assistant", "timestamp": iso(end), "message": m} for m in blocks),
    ]


def codex(prompt, cached, answer, start, _):
    last = {"input_tokens": prompt, "cached_input_tokens": cached, "output_tokens": answer}
    info = {"total_token_usage": {"input_tokens": 999}, "last_token_usage": last}
    return [{"timestamp": iso(start), "type": "event_msg", "payload": {"info": info}}] * 2


def weka(prompt, _, answer, start, end):
    return {"t": start, "type": "n", "in": prompt, "out": answer, "api_time": end - start}


SPANS = [*each(span), span(250, 96, 30, 0, 10, "invoke_agent"), {"name": "GET", "attributes": []}]
RUNS = [{"start_time": 5, "duration": 60, "requests": {"successful": each(guidellm)}}]
WITH_SESSIONS = {
    "aiperf-0.13.jsonl": lines([*each(aiperf), {"metrics": {}, "error": {"code": 499}}]),
    "guidellm-2.json": json.dumps({"config": {"prompt_tokens": 7}, "benchmarks": RUNS}),
    "otlp.json": json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": SPANS}]}]}),
    "litellm-1.115.csv": pd.DataFrame(each(litellm)).to_csv(index=False),
    "litellm-1.115.json": json.dumps([row | {"messages": None} for row in each(litellm)]),
    "litellm-1.115.parquet": pd.DataFrame(each(litellm)).to_parquet,
    "claude-code-2.jsonl": lines([{"type": "summary"}, *chain(*each(claude_code))]),
    "weka.json": json.dumps({"id": "a", "tool_tokens": 40, "requests": each(weka)}, indent=2),
    "weka-as-text.json": json.dumps(
        {"requests": [{key: str(cell) for key, cell in row.items()} for row in each(weka)]}
    ),
    "weka.parquet": pd.DataFrame([{"id": "a", "requests": each(weka)}]).to_parquet,
}
RUN = {"total_input_tokens": 250, "server_info": {"max_prefill_tokens": 8192}}
OTHERS = {
    "anthropic.jsonl": lines(each(anthropic)),
    "anthropic.csv": pd.json_normalize(each(anthropic)).to_csv(index=False),
    "anthropic-batch.jsonl": lines({"result": {"message": m}} for m in each(anthropic)),
    "openai-batch.jsonl": lines({"response": {"body": body}} for body in each(openai)),
    "responses.jsonl": lines(each(responses)),
    "two-apis.jsonl": lines([anthropic(*TURNS[0]), openai(*TURNS[1])]),
    "said-twice.csv": (
        "prompt_tokens,cached_tokens,prompt_cache_hit_tokens,prompt_cache_miss_tokens,osl\n"
        "100,0,0,100,10\n150,96,96,54,20\n"
    ),
    "json-cells.csv": pd.DataFrame(each(openai)).map(json.dumps).to_csv(index=False),
    "gateway.csv": "prompt_tokens,cache_read_input_tokens,output_tokens\n100,0,10\n150,96,20\n",
    "other-names.csv": "input_tokens,cache_hit_tokens,output_tokens\n100,0,10\n54,96,20\n",
    "codex.jsonl": lines([{"type": "session_meta", "payload": {"id": "s"}}, *chain(*each(codex))]),
    "sglang-1.0.jsonl": lines(RUN | {"input_lens": [t[0]], "output_lens": [t[2]]} for t in TURNS),
}


@pytest.mark.parametrize("name", WITH_SESSIONS | OTHERS)
def test_every_log_gives_the_same_requests(load, name):
    workload = load(name, (WITH_SESSIONS | OTHERS)[name])
    assert (workload.prompt_lens.tolist(), workload.output_lens.tolist()) == ([100, 150], [10, 20])
    if name in WITH_SESSIONS:
        assert workload.sessions.pauses_s.tolist() == pytest.approx([0, 7], abs=1e-3)
        assert workload.prefixes.ends.tolist() == [110]


def test_anthropics_cached_tokens_are_added_even_if_they_are_few(load):
    usage = {"input_tokens": 900, "cache_read_input_tokens": 100, "output_tokens": 5}
    workload = load("a.jsonl", lines([{"usage": usage}]))
    assert workload.prompt_lens.tolist() == [1000]
    assert "held 10% of the prompt tokens, but none are taken to be shared" in workload.notes[1]


def test_a_column_that_looks_like_prompt_tokens_must_be_counted_or_ruled_out(load):
    content = "system_tokens,prompt_tokens,input_tokens,output_tokens,input_token_cost\n9,5,5,2,1\n"
    with pytest.raises(BadInput, match=r"line 2: 'system_tokens'.*=prompt_tokens\+system_tokens"):
        load("a.csv", content)
    for names, length in (("prompt_tokens+system_tokens", 14), ("prompt_tokens", 5)):
        assert load("a.csv", content, columns=(f"prompt_tokens={names}",)).prompt_lens[0] == length
    assert load("a.csv", content.replace("\n9", "\n0")).prompt_lens[0] == 5


def test_two_nested_counts_of_one_name_are_not_guessed_between(load):
    record = {name: {"input_tokens": 5, "output_tokens": 2} for name in ("total", "last")}
    with pytest.raises(BadInput, match="both look like prompt tokens"):
        load("a.jsonl", lines([record]))


@pytest.mark.parametrize(
    "path", ["log.calls.size.{}", "log.calls[].size.{}", "log.calls[0].size.{}"]
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_column_reaches_into_objects_lists_and_json_text(load, name, path):
    logs = [{"calls": [{"size": {"a": prompt, "b": 2}}]} for prompt in (5, 6)]
    table = pd.DataFrame({"id": [1, 2], "log": map(json.dumps, logs)}).to_csv(index=False)
    content = table if name == "a.csv" else lines({"log": log} for log in logs)
    columns = f"prompt_tokens={path.format('a')}", f"output_tokens={path.format('b')}"
    assert load(name, content, columns=columns).prompt_lens.tolist() == [5, 6]


def test_prompts_are_kept_unless_they_are_far_shorter_than_their_lengths(load):
    def prompts(**row):
        return load("a.jsonl", lines([{"prompt": "x" * 200, "output_tokens": 2} | row])).prompts

    assert prompts(prompt_tokens=230) and prompts(prompt_tokens=20) and prompts(prompt_tokens="?")
    assert prompts(prompt_tokens=900) is None


NEW = [{"input_length": 200}, {"input_length": 30, "delay": 500}, {"input_length": 20, "delay": 0}]


@pytest.mark.parametrize(
    ("column", "expected", "note"),
    [
        ((), [200, 240, 270], "only its new tokens"),
        (("prompt_tokens=input_length",), [200, 30, 20], "whole prompts. They do not grow"),
    ],
)
def test_aiperfs_turns_follow_their_history(load, column, expected, note):
    rows = [turn | {"session_id": name, "output_length": 10} for turn in NEW for name in "ab"]
    workload = load("a.jsonl", lines(rows), columns=column)
    assert workload.prompt_lens[::2].tolist() == workload.prompt_lens[1::2].tolist() == expected
    assert any(note in each for each in workload.notes)


def test_turns_that_grow_are_whole_unless_said_otherwise(load):
    rows = lines({"session_id": 1, "input_length": n, "output_length": 10} for n in (50, 55))
    whole = load("a.jsonl", rows)
    assert (whole.prompt_lens.tolist(), whole.prefixes.ends.tolist()) == ([50, 55], [50])
    assert load("a.jsonl", rows, columns=("new_tokens=input_length",)).prompt_lens[1] == 115


def test_aiperfs_turns_of_text_follow_their_history(load):
    turns = [
        {"text": "Hello", "output_length": 9},
        {"text": "Again", "output_length": 9, "delay": 5},
    ]
    workload = load("a.jsonl", lines([{"turns": turns}] * 2))
    first = workload.prompt_lens[0]
    assert workload.prompt_lens.tolist() == [first, 2 * first + 9] * 2
    assert workload.sessions.pauses_s.tolist() == [0, 0.005] * 2


BODY = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 7}
SENT = [{"timestamp": ns(at), "request_inputs": {"payload": json.dumps(BODY)}} for at in (0, 1)]


@pytest.mark.parametrize(
    "document",
    [
        {"data": [{"session_id": name, "payloads": [BODY]} for name in "ab"]},
        {"data": [{"payload": [BODY], "timestamp": [ms]} for ms in (0, 1000)]},
        {"experiments": [{"experiment": {"mode": "concurrency"}, "requests": SENT}], "version": ""},
        {"requests": [{"custom_id": name, "params": BODY} for name in "ab"]},
    ],
    ids=["aiperf's inputs", "genai-perf's inputs", "genai-perf's export", "anthropic's batch"],
)
def test_requests_are_found_inside_a_tools_file(load, tiny_model, document):
    workload = load("a.json", json.dumps(document))
    expected = Tokenizer(tiny_model).chat(BODY["messages"])
    assert [ids.tolist() for ids in workload.prompts] == [expected] * 2
    assert workload.output_lens.tolist() == [7, 7]


@pytest.mark.parametrize("start_s", [0, 30], ids=["its own clock", "the session's"])
def test_a_sub_agent_runs_beside_its_parent(load, start_s):
    inner = [weka(50, 0, 5, start_s + at, start_s + at + 1) | {"think_time": at} for at in (0, 3)]
    agent = {"t": 30, "type": "subagent", "tool_tokens": 8, "requests": inner}
    requests = [*each(weka), agent, agent | {"requests": []}, weka(200, 0, 5, 60, 61)]
    workload = load("a.json", json.dumps({"id": "a", "system_tokens": 40, "requests": requests}))
    assert workload.sessions.follows.tolist() == [0, 0, 1, 2, 1]
    assert workload.sessions.pauses_s.tolist() == [0, 7, 20, 3, 50]
    assert workload.sessions.shared_tokens.tolist() == [40, 40, 8, 8, 40]


def test_local_hash_ids_share_nothing_between_sessions(load):
    requests = [weka(128, 0, 5, 0, 1) | {"hash_ids": [1, 2]}]
    for scope, is_shared in (("local", False), ("global", True)):
        traces = ({"id": name, "hash_id_scope": scope, "requests": requests} for name in "ab")
        assert load("a.jsonl", lines(traces)).states_sharing == is_shared


def test_a_folder_of_transcripts_is_one_log(tmp_path, tiny_model):
    (tmp_path / "s/subagents").mkdir(parents=True)
    (tmp_path / "s.jsonl").write_text(WITH_SESSIONS["claude-code-2.jsonl"])
    side = claude_code(9000, 0, 5, 3, 4, isSidechain=True, agentId="a")
    side += claude_code(60, 0, 5, 5, 6, isSidechain=True, agentId="a")
    (tmp_path / "s/subagents/agent-a.jsonl").write_text(lines(side))
    (tmp_path / "s/subagents/agent-a.meta.json").write_text('{"prompt": "Look"}')
    (tmp_path / "old.jsonl").write_text(lines([{"type": "summary"}]))
    workload = load_workload(Spec(model=str(tiny_model), workload=str(tmp_path)))
    assert workload.prompt_lens.tolist() == [100, 60, 150]
    assert workload.sessions.follows.tolist() == [0, 0, 0]
    assert "the first is s/subagents/agent-a.jsonl line 2" in " ".join(workload.notes)


SCHEMA = {"type": "object", "properties": {"place": {"type": "string"}}}
FUNCTION = {"name": "tides", "description": "High water", "parameters": SCHEMA}
CALL = {"name": "tides", "arguments": '{"place": "pier"}'}
ASKED = {"role": "user", "content": "When?"}
TOOL_USE = {"type": "tool_use", "id": "1", "name": "tides", "input": {"place": "pier"}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "2 pm"}]}
REQUESTS = [
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            ASKED,
            {"role": "assistant", "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "2 pm"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
    },
    {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            ASKED,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, TOOL_USE]},
            {"role": "user", "content": [RESULT]},
        ],
        "tools": [{"name": "tides", "description": "High water", "input_schema": SCHEMA}],
    },
    {
        "instructions": "Be brief.",
        "input": [
            ASKED,
            {"type": "function_call", "call_id": "1"} | CALL,
            {"type": "function_call_output", "call_id": "1", "output": "2 pm"},
        ],
        "tools": [{"type": "function"} | FUNCTION, {"type": "web_search"}],
    },
]


@pytest.mark.parametrize("template", [None, "{{ tools | tojson }}{{ messages | tojson }}"])
def test_tools_and_calls_are_in_the_prompt_whichever_api_has_them(
    load, tiny_model, tmp_path, template
):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes((tiny_model / name).read_bytes())
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)
    prompts = [load("a.jsonl", lines([each]), model=str(tmp_path)).prompts[0] for each in REQUESTS]
    (text,) = {Tokenizer(tmp_path).decode(ids) for ids in prompts}
    assert text.count(json.dumps(FUNCTION)) == 1 and '"arguments": {"place": "pier"}' in text
    assert "2 pm" in text and "Be brief." in text
    assert ("You can call these functions" in text) == (template is None)


@pytest.mark.parametrize(
    ("text", "what"),
    [
        (
            '# HELP vllm:x Tokens.\n# TYPE vllm:x counter\nvllm:x_total{m="q",a="b"} 9.0\n',
            "no requests' lengths",
        ),
        ("process_open_fds 12\nprocess_max_fds 1.0e+06\n", "no requests' lengths"),
        ("(APIServer pid=1) INFO 05-11 09:00:01 [loggers.py:1] Avg prompt\n" * 3, "program's log"),
        ('10.0.0.1 - - [11/May/2026] "POST /v1/messages" 200\n' * 3, "program's log"),
        ("model: llama\nworkers:\n  - devices: 8\n", "settings"),
        ("<html>\n<p>Sign in</p>\n</html>\n", "markup"),
        ("when,size,reply\na,200,30\n", "table"),
    ],
)
def test_text_that_is_no_prompts_is_refused_as_what_it_is(load, text, what):
    with pytest.raises(BadInput, match=what):
        load("a.txt", text)


def test_terse_prompts_are_still_prompts(load):
    assert len(load("a.txt", "Q: why\nTranslate: chat\nsolve x = 2\n12+34=\nFactor 91\n")) == 5


@pytest.mark.parametrize(
    ("name", "num_requests", "mean_prompt"),
    [
        ("cached-usage.jsonl", 48, 3691),
        ("spend-log.csv", 40, 1166),
        ("new-tokens.jsonl", 40, 2396),
        ("agent-traces.jsonl", 40, 2055),
    ],
)
def test_made_up_logs_have_their_known_lengths(name, num_requests, mean_prompt):
    workload = load_workload(Spec(model="llama3.1-8b", workload=str(LOGS / name)))
    assert (len(workload), round(workload.prompt_lens.mean())) == (num_requests, mean_prompt)


def test_twelve_tools_take_the_tokens_that_serve_counts(smol_model):
    workload = load_workload(Spec(model=str(smol_model), workload=str(LOGS / "with-tools.jsonl")))
    assert workload.prompt_lens.tolist() == [1608]


def test_wekas_own_file_adds_up_to_the_totals_in_its_header(test_data):
    path = test_data / "traffic/weka-native-trace_0291.json"
    workload = load_workload(Spec(model="llama3.1-8b", workload=str(path)))
    totals = {"input": workload.prompt_lens.sum(), "output": workload.output_lens.sum()}
    assert totals == json.loads(path.read_text())["totals"]["combined_tokens"]
