"""Keys and end users on loopback: who gets in, what they share, and what the logs tell of them."""

import asyncio
import json
import os
import signal
import ssl
import urllib.request
from unittest import mock

import aiohttp
import openai
import psutil
import pytest

from router.http.tenants import Tenants
from splitserve.config.deployment import Deadlines, Network
from splitserve.errors import BadInput
from splitserve.runtime.api_key import KEY_FILE_VARIABLE, KEY_VARIABLE, endpoint_keys
from tests.serving.agents import anthropic_beside
from tests.serving.application import format_of, user
from tests.serving.cluster import cluster

ROUTES = ("completions", "chat", "responses", "messages")


@pytest.fixture(scope="module", params=["splitserve", "dynamo"])
def served(request, tiny_model, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_bytes(b"\xef\xbb\xbfred\r\n\r\n# the other team\r\nblue \r\n")
    settings = {"prefix_caching": True, "block_size": 16, "router": request.param}
    with (
        mock.patch.dict(os.environ, {KEY_FILE_VARIABLE: str(keys)}),
        cluster(tiny_model, "1P+1D", deadlines=Deadlines(drain_s=0.3), **settings) as running,
    ):
        yield running


def client_of(served, key):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key=key, max_retries=0)


def num_cached(served, route, text, key, **fields):
    asked = {"model": served.spec.model, "extra_body": fields}
    with client_of(served, key) as client:
        if route == "messages":
            asked["extra_body"] = {"cache_salt": fields.get("cache_salt")}
            asked["metadata"] = {
                "user_id": fields.get("user", "") + fields.get("safety_identifier", "")
            }
            answer = anthropic_beside(client).messages.create(
                messages=[user(text)], max_tokens=2, **asked
            )
            return answer.usage.cache_read_input_tokens
        if route == "responses":
            usage = client.responses.create(input=text, max_output_tokens=2, **asked).usage
            return usage.input_tokens_details.cached_tokens
        if route == "chat":
            answer = client.chat.completions.create(messages=[user(text)], max_tokens=2, **asked)
        else:
            answer = client.completions.create(prompt=text, max_tokens=2, **asked)
    return answer.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("route", ROUTES)
def test_only_the_same_key_user_and_salt_find_a_prefix(served, route):
    text = f"{route}: the secret is 42. " * 4
    askers = [
        ("red", {}),
        ("blue", {}),
        ("red", {"user": "ann"}),
        ("red", {"user": "bob"}),
        ("blue", {"user": "ann"}),
        ("red", {"safety_identifier": "cy"}),
        ("red", {"safety_identifier": "cy", "user": "ann"}),
        ("red", {"cache_salt": "ann"}),
        ("red", {"cache_salt": "ann", "user": "ann"}),
    ]
    for is_second in (False, True):
        hits = [num_cached(served, route, text, key, **fields) > 0 for key, fields in askers]
        assert hits == [is_second] * len(askers)


def test_every_route_that_is_listed_works(served):
    def ask(path, body=None):
        headers = {"x-api-key": "red", "Content-Type": "application/json"}
        data = body and json.dumps(body | {"model": served.spec.model}).encode()
        with urllib.request.urlopen(
            urllib.request.Request(served.url + path, data, headers)
        ) as got:
            return got.read()

    chat = {"messages": [user("Hi")]}
    bodies = {
        "/v1/chat/completions": chat | {"max_tokens": 1},
        "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
        "/v1/responses/input_tokens": {"input": "Hi"},
        "/v1/messages": chat | {"max_tokens": 1},
        "/v1/messages/count_tokens": chat,
        "/tokenize": chat,
        "/detokenize": {"tokens": [5]},
    }
    answers = {}
    for path, methods in json.loads(ask("/openapi.json"))["paths"].items():
        [method] = methods
        body = bodies[path] if method == "post" else None
        answers[path] = ask(path.format(model_id=served.spec.model), body)
    assert answers.keys() > {*bodies, "/v1/models", "/metrics", "/health"}
    posted = {path: json.loads(answers[path]) for path in bodies}
    assert (
        posted["/v1/chat/completions"]["usage"]["prompt_tokens"]
        == posted["/v1/messages/count_tokens"]["input_tokens"]
        == posted["/v1/responses/input_tokens"]["input_tokens"]
        == posted["/tokenize"]["count"]
    )


@pytest.mark.parametrize("key", ["green", "# the other team", "red blue"])
def test_a_key_that_is_set_is_checked_on_loopback(served, key):
    with client_of(served, key) as client, pytest.raises(openai.AuthenticationError) as refused:
        client.models.list()
    assert refused.value.code == "invalid_api_key"


def test_no_port_of_the_frontend_answers_without_a_key(served):
    [frontend] = [each for each in served.status().processes if each.name.startswith("frontend")]
    listening = psutil.Process(frontend.pid).net_connections()
    ports = {each.laddr.port for each in listening if each.status == "LISTEN"}
    assert len(ports) > 1
    trusting = ssl._create_unverified_context()
    for url in (f"{s}://127.0.0.1:{port}/v1/models" for port in ports for s in ("http", "https")):
        with pytest.raises(Exception):  # noqa: B017 (a refusal, a reset, or bytes that are no HTTP)
            urllib.request.urlopen(url, timeout=0.5, context=trusting)


def test_nothing_of_a_refused_request_is_logged(served):
    secret = "hunter" + "2"
    function = {"name": secret, "parameters": {"$ref": f"#/{secret}"}}
    refused = [
        {"response_format": format_of({"type": secret})},
        {"guided_regex": f"({secret}"},
        {"tools": [{"type": "function", "function": function}], "tool_choice": "required"},
        {"tools": [{"type": "function", "function": {"name": f"{secret} ?"}}]},
        {"temperature": secret},
        {secret: 1},
        {"model": secret},
        {"messages": [{"role": secret, "content": secret}]},
    ]
    with client_of(served, "red") as client:
        for fields in refused:
            for stream in (False, True):
                with pytest.raises(openai.APIError):
                    asked = {"model": served.spec.model, "messages": [user(secret)]}
                    [*client.chat.completions.create(**asked, stream=stream, extra_body=fields)]
    for route in ROUTES:
        num_cached(served, route, secret, "red", user=secret)
    for log in served.folder.glob("logs/*.log"):
        assert not [line for line in log.read_text().splitlines() if secret in line], log.name


async def test_answers_that_outlast_a_stop_end_with_an_error(served):
    """Last, since it stops the frontend."""
    [frontend] = [each for each in served.status().processes if each.name.startswith("frontend")]
    workers = [psutil.Process(each.pid) for each in served.workers("decode")]
    body = {"model": served.spec.model, "prompt": "Hi", "max_tokens": 4000, "ignore_eos": True}
    async with aiohttp.ClientSession(
        served.url, headers={"Authorization": "Bearer red"}
    ) as session:
        plain = asyncio.ensure_future(session.post("/v1/completions", json=body))
        stream = await session.post("/v1/completions", json=body | {"stream": True})
        try:
            for worker in workers:
                worker.suspend()
            os.kill(frontend.pid, signal.SIGTERM)
            last = (await stream.text()).strip().rpartition("data: ")[2]
            refusal = await plain
        finally:
            for worker in workers:
                worker.resume()
        assert "stopped before this answer ended" in json.loads(last)["error"]["message"]
        assert refusal.status == 503 and "stopped before" in await refusal.text()


def salt_of(tenants, key="", **request):
    tenants.set_cache_salt(request, tenants.identify(f"Bearer {key}"))
    return request.get("nvext", {}).get("cache_salt")


def test_users_can_be_let_share_and_keys_cannot():
    tenants = Tenants(("red", "blue"), users_share=True)
    assert salt_of(tenants, "red", user="ann") == salt_of(tenants, "red", safety_identifier="bob")
    assert salt_of(tenants, "red") not in (None, salt_of(tenants, "blue"))
    assert salt_of(tenants, "red") != salt_of(tenants, "red", cache_salt="mine")


def test_nobody_can_choose_anothers_salt():
    anns = salt_of(Tenants(), user="ann")
    assert salt_of(Tenants()) is None
    assert anns not in (None, salt_of(Tenants(), nvext={"cache_salt": anns}))


@pytest.mark.parametrize(
    ("text", "cause"),
    [(b"", "holds no API key"), (b"a\nk\xe9y", "line 2"), (b"k\n" * 60_000, "over the limit")],
    ids=["empty", "not ASCII", "huge"],
)
def test_a_key_file_that_cannot_be_used_opens_nothing(monkeypatch, tmp_path, text, cause):
    (tmp_path / "keys").write_bytes(text)
    monkeypatch.setenv(KEY_FILE_VARIABLE, str(tmp_path / "keys"))
    with pytest.raises(BadInput, match=cause):
        endpoint_keys(Network())


def test_beyond_loopback_a_key_is_needed_and_no_auth_waives_only_that(monkeypatch):
    monkeypatch.delenv(KEY_FILE_VARIABLE, raising=False)
    monkeypatch.setenv(KEY_VARIABLE, " ")
    with pytest.raises(BadInput, match="needs an API key"):
        endpoint_keys(Network(host="0.0.0.0"))
    assert endpoint_keys(Network(host="0.0.0.0", no_auth=True)) == ()
    monkeypatch.setenv(KEY_VARIABLE, "a key")
    assert endpoint_keys(Network(host="0.0.0.0", no_auth=True)) == ("a key",)
    monkeypatch.setenv(KEY_VARIABLE, "# as in a Secret\nred\nblue\n")
    assert endpoint_keys(Network()) == ("red", "blue")
