"""A bad request gets a 4xx that names the cause, and disturbs nobody."""

import asyncio
import contextlib
import http.client
import json
import time

import aiohttp
import psutil
import pytest

from tests.serving.client import Refused, prompt_of
from tests.serving.cluster import until

SECRET = "xylophone-marmalade"
UNSUPPORTED = [
    ({"best_of": 2}, "best_of"),
    ({"echo": True}, "echo"),
    ({"guided_regex": "a+"}, "ignore_eos"),
    ({"guided_grammar": 'root ::= "a"', "ignore_eos": False}, "guided_grammar"),
    ({"stop_token_ids": [7]}, "stop_token_ids is not supported together with ignore_eos"),
    ({"stop_token_ids": [999], "ignore_eos": False}, "stop_token_ids has an id outside"),
    ({"logit_bias": {"5": 10}}, "logit_bias"),
    ({"suffix": "end"}, "suffix"),
    ({"stop": ["x"], "ignore_eos": True}, "ignore_eos"),
    ({"nvext": {"max_thinking_tokens": 3}}, "max_thinking_tokens"),
    ({"prompt": [5, 999999]}, "999999, outside the vocabulary"),
    ({"mirostat": 2}, "mirostat"),
]
OUT_OF_RANGE = [
    {"prompt": []},
    {"prompt": [320]},
    {"prompt": [-1]},
    {"prompt": [2**40]},
    {"prompt": prompt_of(384)},
    {"prompt": SECRET * 2000},
    {"prompt": {"text": SECRET}},
    {"max_tokens": 0},
    {"max_tokens": -1},
    {"max_tokens": 10**6},
    {"max_tokens": SECRET},
    {"temperature": -1},
    {"temperature": 1e9},
    {"top_p": 1.5},
    {"top_k": -5},
    {"seed": 2**70},
    {"model": "another"},
]


@pytest.mark.parametrize(("options", "named"), UNSUPPORTED)
async def test_an_unsupported_option_is_a_400_that_names_it(split, options, named):
    with pytest.raises(Refused, match=named) as refusal:
        await split.complete(**{"prompt": prompt_of(5), "max_tokens": 4} | options)
    assert refusal.value.status == 400


async def test_options_at_their_neutral_values_pass(split, same):
    neutral = {"n": 1, "presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}, "top_p": 1}
    await same(await split.complete(prompt_of(5), 4, **neutral), prompt_of(5), 4)


async def test_a_client_cannot_skip_the_prefill_pool(split):
    before = split.total("transfers_done")
    await split.complete(prompt_of(5), 4, nvext={"annotations": ["x-bypass-remote-prefill"]})
    assert split.total("transfers_done") == before + 1


async def test_bad_requests_get_a_4xx_disturb_no_stream_and_leave_no_prompt_in_logs(split, same):
    good = {"model": split.spec.model, "prompt": SECRET, "max_tokens": 4}
    bodies = [json.dumps(good | each).encode() for each in OUT_OF_RANGE]
    bodies += [b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000, json.dumps(SECRET).encode()]
    bodies += [json.dumps(good | {"prompt": "x" * 3_000_000}).encode()]
    restarts = [each.restarts for each in (*split.workers(), *split.status().processes)]
    with split.fault("slow"):
        task, completion = split.begin(prompt_of(9), 200)
        await until(lambda: completion.ids)
        for body in bodies:
            async with aiohttp.request(
                "POST",
                f"{split.url}/v1/completions",
                data=body if len(body) < 2**20 else pieces_of(body),
                headers={"content-type": "application/json"},
            ) as answer:
                assert 400 <= answer.status < 500, (body[:80], await answer.text())
        reader, writer = await asyncio.open_connection(*split.url[7:].split(":"))
        writer.write(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert (await reader.read()).split()[1] == b"400"
        writer.close()
    await same(await task, prompt_of(9), 200)
    await split.complete(SECRET, 4)
    await split.clean()
    assert [each.restarts for each in (*split.workers(), *split.status().processes)] == restarts
    logs = [path.read_text() for path in split.folder.glob("logs/*")]
    assert logs and not [line for log in logs for line in log.splitlines() if SECRET in line]


async def pieces_of(body):
    for start in range(0, len(body), 65536):
        yield body[start : start + 65536]


@pytest.mark.parametrize(
    ("method", "path", "content_type", "size", "status"),
    [
        ("POST", "/v1/completions", "text/plain", 900_000, 415),
        ("POST", "/nowhere", "application/json", 900_000, 404),
        ("PUT", "/v1/completions", "application/json", 900_000, 405),
        ("POST", "/v1/completions", "application/json", 3_000_000, 413),
    ],
)
def test_a_client_refused_while_it_sends_reads_why(split, method, path, content_type, size, status):
    """This client sends everything before it reads, and keeps its connection unless told not to."""
    body = json.dumps({"model": split.spec.model, "prompt": "x" * size}).encode()

    def slowly():
        for start in range(0, len(body), 65536):
            yield body[start : start + 65536]
            time.sleep(0.001)

    with contextlib.closing(http.client.HTTPConnection(split.url[7:], timeout=60)) as connection:
        for _ in range(10):
            for sent in (body, slowly()):
                connection.request(method, path, sent, {"content-type": content_type})
                answer = connection.getresponse()
                answer.read()
                assert answer.status == status


async def test_no_socket_listens_beyond_loopback(split):
    await split.complete(prompt_of(40), 4)
    status = split.status()
    pids = [each.pid for each in (*status.workers, *status.processes)]
    sockets = [each for pid in pids for each in psutil.Process(pid).net_connections("inet")]
    open_to_callers = [each.laddr for each in sockets if not each.raddr]
    assert len(open_to_callers) >= len(pids)
    assert {address.ip for address in open_to_callers} <= {"127.0.0.1", "::1"}


CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
USER = {"role": "user", "content": "hi"}


@pytest.mark.parametrize(
    ("route", "sent", "alike"),
    [
        (
            "chat/completions",
            {"messages": [USER, {"role": "assistant", "content": None, "tool_calls": [CALL]}]},
            {"messages": [USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}]},
        ),
        (
            "chat/completions",
            {"messages": [{"role": "developer", "content": [{"type": "text", "text": "a"}]}, USER]},
            {"messages": [{"role": "system", "content": "a"}, USER]},
        ),
        ("chat/completions", {"messages": [USER], "stop": [], "echo": None}, {"messages": [USER]}),
        ("completions", {"prompt": "hi", "stop": [], "safety_identifier": "s"}, {"prompt": "hi"}),
        (
            "completions",
            {"prompt": "hi", "max_completion_tokens": 5},
            {"prompt": "hi", "max_tokens": 5},
        ),
    ],
)
async def test_openais_other_spellings_get_the_same_answer(split, route, sent, alike):
    answers = []
    for fields in (sent, alike):
        body = {"model": split.spec.model, "max_tokens": 3, "temperature": 0} | fields
        async with aiohttp.request("POST", f"{split.url}/v1/{route}", json=body) as answer:
            assert answer.status == 200, await answer.text()
            found = await answer.json()
        del found["usage"]["prompt_tokens_details"]  # the second finds the first in the cache
        answers.append((found["choices"], found["usage"]))
    assert answers[0] == answers[1]
