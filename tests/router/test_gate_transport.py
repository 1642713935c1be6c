"""How the gate carries requests, streams and refusals between a client and Dynamo."""

import asyncio
import gzip
import itertools
import json
import random
import re
import socket

import aiohttp
import pytest
import uvloop
from aiohttp import web

from router.http.connection import MAX_UNSENT_BYTES
from splitserve.errors import CannotMove
from tests.router.gated import EVENTS, HEAD, echo, post, raw
from tests.serving.cluster import until


async def test_a_reader_that_stops_is_cut_off_and_delays_nobody(gated):
    cut, sent = asyncio.Event(), 0

    async def flood(request):
        nonlocal sent
        if request.method == "POST":
            return await echo(request)
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        try:
            while sent < 100 * MAX_UNSENT_BYTES:
                await response.write(bytes(2**16) + b"\n\n")
                sent += 2**16
        finally:
            cut.set()

    async with gated(flood) as (_, address):
        with socket.create_connection(address) as idle:
            idle.sendall(b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
            async with post(address) as got:
                assert await got.read() == b"{}"
            await cut.wait()
    assert MAX_UNSENT_BYTES < sent < 10 * MAX_UNSENT_BYTES


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_split_pipelined_and_half_closed_requests_are_answered_in_order(gated, run):
    """Seeded. A client that hangs up at any byte leaves nothing behind."""
    seen = []

    async def late_echo(request):
        seen.append(body := await request.read())
        await asyncio.sleep(0.001 * (len(body) % 7))
        return await echo(request)

    def draw(rng, number):
        body = b'{"model":"%s"}' % (b"%d" % number * rng.randint(1, 7))
        chunked = b"transfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        return rng.choice(
            [
                (raw(body), b"200", body),
                (HEAD + chunked, b"200", body),
                (raw(gzip.compress(body), b"content-encoding: gzip\r\n"), b"200", body),
                (raw(b'{"suffix":"x"}'), b"400", b'"code":null}}'),
                (b"HEAD /v1/models HTTP/1.1\r\nhost: x\r\n\r\n", b"200", b"\r\n\r\n"),
            ]
        )

    async def client(address, seed):
        rng = random.Random(seed)
        drawn = [draw(rng, number) for number in range(rng.randint(1, 5))]
        data = b"".join(each[0] for each in drawn)
        cuts = sorted(rng.sample(range(len(data)), 6))
        reader, writer = await asyncio.open_connection(*address)
        hangs_up = seed % 3 == 0
        for start, end in itertools.pairwise([0, *cuts] + [len(data)] * (not hangs_up)):
            writer.write(data[start:end])
            await asyncio.sleep(0)
        if not hangs_up:
            writer.write_eof()
            answers = re.split(rb"HTTP/1\.1 ", await reader.read())[1:]
            answers = [each for each in answers if not each.startswith(b"100")]
            for answer, (_, status, ending) in zip(answers, drawn, strict=True):
                assert answer.startswith(status) and answer.endswith(ending), seed
        writer.close()

    async def check():
        async with gated(late_echo) as (gate, address):
            await asyncio.gather(*(client(address, seed) for seed in range(90)))
            await until(lambda: not gate.is_busy, 10)
        assert not [body for body in seen if b"suffix" in body]

    run(check())


async def test_a_hang_up_before_the_answer_cancels_the_request(gated):
    asked, cancelled = asyncio.Event(), asyncio.Event()

    async def silent(request):
        asked.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async with gated(silent) as (_, address):
        with socket.create_connection(address) as client:
            client.sendall(raw(b"{}"))
            await asked.wait()
        await asyncio.wait_for(cancelled.wait(), 10)


async def test_a_cut_stream_does_not_look_whole(gated):
    async def cut(request):
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        await response.write(b"data: 1\n\ndata: {")
        request.transport.close()
        return response

    async with gated(cut) as (_, address), post(address) as got:
        first, last = (await got.text()).strip().split("\n\n")
    assert first == "data: 1"
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == 503


@pytest.mark.parametrize("version", [aiohttp.HttpVersion10, aiohttp.HttpVersion11])
async def test_each_part_of_a_stream_arrives_before_the_next_is_written(gated, version):
    parts, may_go_on = [b"data: %d\n\n" % 10**n for n in range(30)], asyncio.Semaphore(0)

    async def paced(request):
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        for part in parts:
            await may_go_on.acquire()
            await response.write(part)
        return response

    async with gated(paced) as (_, address), aiohttp.ClientSession(version=version) as session:
        for _ in range(2):
            async with session.post(
                f"http://127.0.0.1:{address[1]}/v1/completions", json={}
            ) as got:
                for part in parts:
                    may_go_on.release()
                    assert await asyncio.wait_for(got.content.readexactly(len(part)), 10) == part
                assert await asyncio.wait_for(got.content.read(), 10) == b""


async def test_an_answer_that_cannot_move_is_a_503_that_says_why(gated):
    message = str(CannotMove("its grammar has begun"))

    async def refuse(request):
        return web.json_response({"message": message}, status=400)

    async with gated(refuse) as (_, address), post(address) as got:
        assert (got.status, (await got.json())["error"]["message"]) == (503, message)


async def test_an_offer_of_http2_is_ignored(gated):
    async with gated(echo) as (_, address):
        reader, writer = await asyncio.open_connection(*address)
        for body in (b"{}", b'{"suffix": "x"}'):
            writer.write(raw(body, b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"))
            answer = await reader.readuntil(b"}")
            assert answer.startswith(b"HTTP/1.1 200" if body == b"{}" else b"HTTP/1.1 400")
        assert b"suffix" in answer
        writer.close()


async def test_a_client_that_waits_to_be_asked_for_its_body_is(gated):
    async with gated(echo) as (_, address):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(raw(b"{}", b"expect: 100-continue\r\n")[:-2])
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
        writer.write(b"{}")
        assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200")
        writer.close()


async def test_a_closed_gate_lists_no_model(gated):
    async with gated(echo) as (gate, address):
        gate.is_open = False
        async with aiohttp.request("GET", f"http://127.0.0.1:{address[1]}/v1/models") as got:
            assert (await got.json())["data"] == []
        async with post(address) as got:
            assert (got.status, got.headers["retry-after"]) == (503, "1")


@pytest.mark.parametrize(
    ("model", "answer", "status"),
    [("m", b"", 503), ("m", b'{"message":"Model not found"}', 503), ("other", b"{}", 404)],
)
async def test_a_missing_router_is_a_503_and_another_model_a_404(gated, model, answer, status):
    async def not_found(request):
        return web.Response(status=404, body=answer)

    async with gated(not_found) as (_, address), post(address, json.dumps({"model": model})) as got:
        assert (got.status, "retry-after" in got.headers) == (status, status == 503)
