"""The gate's keys, and the limits that keep one client from holding up the others."""

import asyncio
import contextlib
import gzip
import itertools
import json
import time

import pytest
from aiohttp import web

from tests.router.gated import HEAD, LIMIT, echo, post, raw
from tests.serving.cluster import until


@pytest.mark.parametrize("sent", [b"", HEAD, raw(b"{}")[:-1], raw(b"{}")])
async def test_a_silent_connection_is_closed(gated, monkeypatch, sent):
    monkeypatch.setattr("router.http.gate.IDLE_S", 0.05)
    monkeypatch.setattr("router.http.gate._LINGER_S", 0.05)
    async with gated(echo) as (_, address):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(sent)
        await asyncio.wait_for(reader.read(), 10)
        assert reader.at_eof()
        writer.close()


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize(("size", "status"), [(LIMIT, 200), (LIMIT + 1, 413)])
async def test_the_body_limit_is_exact_and_counts_what_is_unpacked(gated, size, status, is_gzipped):
    body = b"{}".ljust(size)
    async with gated(echo) as (_, address):
        reader, writer = await asyncio.open_connection(*address)
        encoding = b"content-encoding: gzip\r\n" * is_gzipped
        writer.write(raw(gzip.compress(body) if is_gzipped else body, encoding))
        assert int((await reader.readuntil(b"}")).split()[1]) == status
        writer.close()


async def test_a_refused_client_is_heard_out_but_not_for_ever(gated, monkeypatch):
    monkeypatch.setattr("router.http.gate._LINGER_S", 0.5)
    async with gated(echo) as (_, address):
        reader, writer = await asyncio.open_connection(*address)
        began = time.monotonic()
        writer.write(HEAD + b"content-length: %d\r\n\r\n" % 2**40)
        assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 413")
        with contextlib.suppress(ConnectionError):
            while not reader.at_eof():
                writer.write(b"x")
                await writer.drain()
                await asyncio.sleep(0.01)
        assert time.monotonic() - began >= 0.5
        writer.close()


async def test_a_stream_that_would_run_out_of_files_is_a_503(gated, monkeypatch):
    monkeypatch.setattr("router.http.connection.resource.getrlimit", lambda kind: (260, 260))
    asked, may_answer = asyncio.Event(), asyncio.Event()

    async def held(request):
        asked.set()
        await may_answer.wait()
        return web.Response()

    async with gated(held) as (_, address):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(raw(b"{}"))
        await asked.wait()
        async with post(address) as got:
            assert got.status == 503 and "ulimit -n" in await got.text()
        may_answer.set()
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
        writer.close()


@pytest.mark.parametrize("sent", [b"", HEAD, raw(b"{}")[:-1]])
async def test_slow_senders_give_way_when_files_run_short(gated, monkeypatch, sent):
    monkeypatch.setattr("router.http.connection.resource.getrlimit", lambda kind: (280, 280))
    async with gated(echo) as (_, address):
        slow = []
        for _ in range(60):
            slow.append(await asyncio.open_connection(*address))
            slow[-1][1].write(sent)
        async with post(address) as got:
            assert got.status == 200
        with contextlib.suppress(ConnectionError):
            assert await asyncio.wait_for(slow[0][0].read(), 10) == b""
        slow[-1][1].write(raw(b"{}")[len(sent) :])
        assert (await slow[-1][0].readline()).startswith(b"HTTP/1.1 200")
        for _, writer in slow:
            writer.close()


async def test_unfinished_bodies_are_held_only_up_to_a_total(gated, monkeypatch):
    monkeypatch.setattr("router.http.connection.MAX_UNFINISHED_BYTES", 2500)
    request = raw(b"{}".ljust(1000))
    async with gated(echo) as (gate, address):
        senders = []
        for count in (1, 2, 3):
            senders.append(await asyncio.open_connection(*address))
            senders[-1][1].write(request[:-1])
            await until(lambda count=count: count == 3 or gate.num_requests == count)
        with contextlib.suppress(ConnectionError):
            assert await asyncio.wait_for(senders[0][0].read(), 10) == b""
        for reader, writer in senders[1:]:
            writer.write(request[-1:])
            assert (await reader.readline()).startswith(b"HTTP/1.1 200")
            writer.close()


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{}] * 15_000}, "tools has 15,000 items, over the limit of 1,536"),
        ({"messages": [{}] * 20_000}, "messages has 20,000 items"),
        ({"stop": ["a", "b" * 5000]}, "a stop string is over the limit"),
        ({"metadata": [[]] * 200_000}, "context_length_exceeded"),
        ({"prompt": "1" * 300_000}, "context_length_exceeded"),
        ({"cache_salt": 5}, "cache_salt must be a string"),
    ],
)
async def test_a_request_that_would_hold_up_the_others_is_refused(gated, fields, named):
    async with gated(echo) as (_, address), post(address, json.dumps(fields)) as got:
        assert got.status == 400 and named in await got.text()


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/models", "/metrics", "/health", "/"])
async def test_every_route_wants_the_key_and_dynamo_never_sees_it(gated, path):
    seen = []

    async def note(request):
        seen.append(request.headers)
        return await echo(request)

    wrong = [b"", b"Bearer", b"Bearer wrong", b"Bearer a keyx", b"a key", b"Bearer a ke\xff"]
    async with gated(note, "a key") as (_, address):
        reader, writer = await asyncio.open_connection(*address)
        for method, given in itertools.product((b"GET", b"POST"), wrong):
            request = raw(b"{}", b"authorization: %s\r\n" % given if given else b"")
            writer.write(request.replace(b"POST /v1/completions", method + b" " + path.encode()))
            answer = await reader.readuntil(b"}}")
            assert answer.startswith(b"HTTP/1.1 401") and b"invalid_api_key" in answer
        assert not seen
        writer.write(raw(b"{}", b"authorization: bearer a key\r\n"))
        assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200")
        writer.close()
    assert "authorization" not in seen[0]
