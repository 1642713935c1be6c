"""The gate, before a small server that stands where Dynamo's would."""

import asyncio
import contextlib
import socket
import time

import aiohttp
import pytest
import uvloop
from aiohttp import web

from router.http.gate import Gate
from router.http.hold_off import HOLD_OFF_S, HoldOff
from router.http.upstream import MAX_UNSENT_BYTES
from splitserve.errors import Overloaded
from splitserve.runtime.ports import listen
from tests.serving.cluster import until


@contextlib.asynccontextmanager
async def gated(handler):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    inner, outer = listen("127.0.0.1", 0), listen("127.0.0.1", 0)
    await web.SockSite(runner, inner).start()
    gate = Gate(inner.getsockname()[1], 2**20, metrics=None)
    gate.is_open = True
    server = await gate.listen(outer)
    try:
        yield gate, outer.getsockname()
    finally:
        server.close()
        await runner.cleanup()


async def echo(request):
    return web.Response(body=await request.read())


async def test_a_reader_that_stops_is_cut_off_and_delays_nobody():
    cut, sent = asyncio.Event(), 0

    async def flood(request):
        nonlocal sent
        if request.method == "POST":
            return await echo(request)
        response = web.StreamResponse()
        await response.prepare(request)
        try:
            while sent < 100 * MAX_UNSENT_BYTES:
                await response.write(bytes(2**16))
                sent += 2**16
        finally:
            cut.set()

    async with gated(flood) as (_, address):
        with socket.create_connection(address) as idle:
            idle.sendall(b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
            async with aiohttp.request("POST", f"http://127.0.0.1:{address[1]}", data=b"hi") as got:
                assert await got.read() == b"hi"
            await cut.wait()
    assert MAX_UNSENT_BYTES < sent < 10 * MAX_UNSENT_BYTES


async def test_a_refused_request_never_reaches_the_server_whole():
    seen = []

    async def note(request):
        seen.append(await request.read())
        return web.Response()

    async with gated(note) as (gate, address):
        reader, writer = await asyncio.open_connection(*address)
        for body in (b'{"prompt": "logit_bias"}', b'{"logit_bias": {"1": 2}}'):
            request = b"POST / HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%s" % (
                len(body),
                body,
            )
            for byte in request:
                writer.write(bytes([byte]))
                await asyncio.sleep(0)
            status = (await reader.readuntil(b"\r\n\r\n")).split()[1]
            assert status == (b"200" if b"prompt" in body else b"400")
        assert seen == [b'{"prompt": "logit_bias"}'] and gate.num_busy == 0
        writer.close()


async def test_an_offer_of_http2_is_ignored():
    async with gated(echo) as (_, address):
        reader, writer = await asyncio.open_connection(*address)
        head = (
            b"POST / HTTP/1.1\r\nhost: x\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
        )
        for body in (b"{}", b'{"suffix": "x"}'):
            writer.write(head + b"content-length: %d\r\n\r\n%s" % (len(body), body))
            answer = await reader.readuntil(b"}")
            assert answer.startswith(b"HTTP/1.1 200" if body == b"{}" else b"HTTP/1.1 400")
        assert b"suffix" in answer
        writer.close()


async def test_a_closed_gate_lists_no_model():
    async with gated(echo) as (gate, address):
        gate.is_open = False
        async with aiohttp.request("GET", f"http://127.0.0.1:{address[1]}/v1/models") as got:
            assert (await got.json())["data"] == []
        async with aiohttp.request("POST", f"http://127.0.0.1:{address[1]}/v1/completions") as got:
            assert got.status == 503


def test_a_hold_off_ends_and_spares_smaller_requests():
    hold_off = HoldOff()
    assert hold_off.refusal(0, 1000) is None
    hold_off.begin(1, 0, 1000, "why")
    assert hold_off.refusal(1, 1000) == "why"
    assert hold_off.refusal(1, 500) is None
    assert hold_off.refusal(1 + HOLD_OFF_S, 1000) is None
    hold_off.end(1)
    assert hold_off.refusal(1, 1000) is None and hold_off.num_refused == 1


async def test_the_gate_repeats_a_429_without_asking_again(monkeypatch):
    monkeypatch.setattr("router.http.hold_off.HOLD_OFF_S", 60)
    message, seen = str(Overloaded("ttft", "too slow")), []

    async def refuse(request):
        seen.append(await request.read())
        return web.json_response({"message": message}, status=400)

    async with gated(refuse) as (_, address):
        for _ in range(3):
            async with aiohttp.request("POST", f"http://127.0.0.1:{address[1]}", data=b"{}") as got:
                assert (got.status, got.headers["retry-after"]) == (429, "1")
                assert (await got.json())["message"] == message
    assert seen == [b"{}"]


async def test_a_429_that_an_answer_has_overtaken_is_not_repeated(monkeypatch):
    monkeypatch.setattr("router.http.hold_off.HOLD_OFF_S", 60)
    asked, overtaken = asyncio.Event(), asyncio.Event()

    async def refuse_the_first_late(request):
        if asked.is_set():
            return web.Response()
        asked.set()
        await overtaken.wait()
        return web.json_response({"message": str(Overloaded("ttft", "too slow"))}, status=400)

    async with gated(refuse_the_first_late) as (_, address):

        async def post():
            async with aiohttp.request("POST", f"http://127.0.0.1:{address[1]}", data=b"{}") as got:
                return got.status

        late = asyncio.create_task(post())
        await asked.wait()
        assert await post() == 200
        overtaken.set()
        assert await late == 429
        assert await post() == 200


async def test_a_client_refused_before_the_server_was_reached_can_finish_sending(monkeypatch):
    loop, reachable = asyncio.get_running_loop(), asyncio.Event()
    connect = loop.create_connection

    async def connect_late(*arguments):
        await reachable.wait()
        return await connect(*arguments)

    async with gated(echo) as (gate, address):
        reader, writer = await asyncio.open_connection(*address)
        monkeypatch.setattr(loop, "create_connection", connect_late)
        writer.write(b"POST / HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n")
        await until(lambda: gate.background)
        writer.write(b"%x\r\n%s" % (2**22, bytes(2**21)))
        assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 413")
        reachable.set()
        await until(lambda: not gate.background)
        assert [each.transport.is_closing() for each in gate.connections] == [False]
        writer.close()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_an_early_refusal_survives_a_write_to_the_server_that_has_gone(run):
    async def check():
        with listen("127.0.0.1", 0) as inner, listen("127.0.0.1", 0) as outer:
            gate = Gate(inner.getsockname()[1], 2**20, metrics=None)
            gate.is_open = True
            server = await gate.listen(outer.dup())
            reader, writer = await asyncio.open_connection(*outer.getsockname())
            writer.write(b"POST / HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n")
            await until(lambda: gate.connections and gate.num_busy and not gate.background)
            (client,) = gate.connections
            with inner.accept()[0] as unread:  # closing it so resets the connection
                unread.sendall(b"HTTP/1.1 415 Unsupported\r\ncontent-length: 0\r\n\r\n")
            client.data_received(b"12345")  # before the loop can read the answer
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 415") and b"connection: close" in head
            assert not client.transport.is_closing() and gate.num_busy == 0
            writer.close()
            await until(lambda: not gate.connections)
            server.close()

    run(check())


async def test_a_refused_client_is_heard_out_but_not_for_ever(monkeypatch):
    monkeypatch.setattr("router.http.gate._QUIET_S", 0.05)
    monkeypatch.setattr("router.http.gate._MAX_LINGER_S", 0.5)
    async with gated(echo) as (gate, address):
        reader, writer = await asyncio.open_connection(*address)
        began = time.monotonic()
        writer.write(b"POST / HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % 2**40)
        assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 413")
        (client,) = gate.connections
        while not client.transport.is_closing():
            client.data_received(b"x")
            await asyncio.sleep(0)
        assert time.monotonic() - began >= 0.5
        writer.close()


async def test_a_request_that_the_server_refused_early_is_not_answered_twice(monkeypatch):
    monkeypatch.setattr("router.http.gate._QUIET_S", 0.05)

    async def refuse(request):
        return web.Response(status=415, text="no")

    async with gated(refuse) as (gate, address):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(b"POST / HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n")
        assert (await reader.readuntil(b"\r\n\r\nno")).startswith(b"HTTP/1.1 415")
        for client in list(gate.connections):
            client.data_received(b"%x\r\n%s" % (2**22, bytes(2**21)))
        assert await reader.read() == b""
        writer.close()
