"""The gate, before a small server that stands where Dynamo's would."""

import asyncio
import contextlib
import gzip
import itertools
import json
import random
import re
import socket
import time

import aiohttp
import pytest
import uvloop
from aiohttp import web

from router.http.connection import MAX_UNSENT_BYTES
from router.http.gate import Gate
from router.http.hold_off import HOLD_OFF_S, HoldOff
from router.http.limits import max_body_bytes
from router.http.prompt_format import PromptFormat
from router.http.tenants import Tenants
from router.http.upstream import UpstreamPool
from splitserve.errors import CannotMove, Overloaded
from splitserve.runtime.ports import listen
from tests.serving.cluster import until

MAX_SEQ_LEN = 100
LIMIT = max_body_bytes(MAX_SEQ_LEN)
HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
EVENTS = {"content-type": "text/event-stream"}


@pytest.fixture(scope="module", autouse=True)
def checkpoint(tiny_model):
    gated.prompts = PromptFormat(tiny_model)


@contextlib.asynccontextmanager
async def gated(handler, *keys):
    app = web.Application(client_max_size=2 * LIMIT)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    inner, outer = listen("127.0.0.1", 0), listen("127.0.0.1", 0)
    await web.SockSite(runner, inner).start()
    upstreams = UpstreamPool(inner.getsockname()[1])
    gate = Gate(upstreams, "m", gated.prompts, MAX_SEQ_LEN, None, Tenants(keys))
    gate.is_open = True
    server = await gate.listen(outer)
    try:
        yield gate, outer.getsockname()
    finally:
        server.close()
        await runner.cleanup()


async def echo(request):
    return web.Response(body=await request.read() or b"nothing")


def post(address, body=b"{}", **headers):
    url, headers["content-type"] = f"http://127.0.0.1:{address[1]}", "application/json"
    return aiohttp.request("POST", f"{url}/v1/completions", data=body, headers=headers)


def raw(body, more=b""):
    return HEAD + more + b"content-length: %d\r\n\r\n%s" % (len(body), body)


async def test_a_reader_that_stops_is_cut_off_and_delays_nobody():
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
def test_split_pipelined_and_half_closed_requests_are_answered_in_order(run):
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


async def test_a_hang_up_before_the_answer_cancels_the_request():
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


async def test_a_cut_stream_does_not_look_whole():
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
async def test_each_part_of_a_stream_arrives_before_the_next_is_written(version):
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


async def test_an_answer_that_cannot_move_is_a_503_that_says_why():
    message = str(CannotMove("its grammar has begun"))

    async def refuse(request):
        return web.json_response({"message": message}, status=400)

    async with gated(refuse) as (_, address), post(address) as got:
        assert (got.status, (await got.json())["error"]["message"]) == (503, message)


async def test_an_offer_of_http2_is_ignored():
    async with gated(echo) as (_, address):
        reader, writer = await asyncio.open_connection(*address)
        for body in (b"{}", b'{"suffix": "x"}'):
            writer.write(raw(body, b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"))
            answer = await reader.readuntil(b"}")
            assert answer.startswith(b"HTTP/1.1 200" if body == b"{}" else b"HTTP/1.1 400")
        assert b"suffix" in answer
        writer.close()


async def test_a_client_that_waits_to_be_asked_for_its_body_is():
    async with gated(echo) as (_, address):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(raw(b"{}", b"expect: 100-continue\r\n")[:-2])
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
        writer.write(b"{}")
        assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200")
        writer.close()


@pytest.mark.parametrize("sent", [b"", HEAD, raw(b"{}")[:-1], raw(b"{}")])
async def test_a_silent_connection_is_closed(monkeypatch, sent):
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
async def test_the_body_limit_is_exact_and_counts_what_is_unpacked(size, status, is_gzipped):
    body = b"{}".ljust(size)
    async with gated(echo) as (_, address):
        reader, writer = await asyncio.open_connection(*address)
        encoding = b"content-encoding: gzip\r\n" * is_gzipped
        writer.write(raw(gzip.compress(body) if is_gzipped else body, encoding))
        assert int((await reader.readuntil(b"}")).split()[1]) == status
        writer.close()


async def test_a_refused_client_is_heard_out_but_not_for_ever(monkeypatch):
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


async def test_a_stream_that_would_run_out_of_files_is_a_503(monkeypatch):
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
async def test_slow_senders_give_way_when_files_run_short(monkeypatch, sent):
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


async def test_unfinished_bodies_are_held_only_up_to_a_total(monkeypatch):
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
async def test_a_request_that_would_hold_up_the_others_is_refused(fields, named):
    async with gated(echo) as (_, address), post(address, json.dumps(fields)) as got:
        assert got.status == 400 and named in await got.text()


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/models", "/metrics", "/health", "/"])
async def test_every_route_wants_the_key_and_dynamo_never_sees_it(path):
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


async def test_a_closed_gate_lists_no_model():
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
async def test_a_missing_router_is_a_503_and_another_model_a_404(model, answer, status):
    async def not_found(request):
        return web.Response(status=404, body=answer)

    async with gated(not_found) as (_, address), post(address, json.dumps({"model": model})) as got:
        assert (got.status, "retry-after" in got.headers) == (status, status == 503)


def test_a_hold_off_ends_and_spares_smaller_requests_and_other_tenants():
    hold_off = HoldOff()
    assert hold_off.refusal(0, "a", 1000) is None
    hold_off.begin(1, 0, "a", 1000, "why")
    assert hold_off.refusal(1, "a", 1000) == "why"
    assert hold_off.refusal(1, "a", 500) is hold_off.refusal(1, "b", 1000) is None
    assert hold_off.refusal(1 + HOLD_OFF_S, "a", 1000) is None
    hold_off.end(1)
    assert hold_off.refusal(1, "a", 1000) is None and hold_off.num_refused == 1


async def test_the_gate_repeats_a_429_without_asking_again(monkeypatch):
    monkeypatch.setattr("router.http.hold_off.HOLD_OFF_S", 60)
    message, seen = str(Overloaded("ttft", "too slow")), []

    async def refuse(request):
        seen.append(await request.read())
        return web.json_response({"message": message}, status=400)

    async with gated(refuse) as (_, address):
        for _ in range(3):
            async with post(address) as got:
                assert (got.status, got.headers["retry-after"]) == (429, "1")
                assert (await got.json())["error"]["message"] == message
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

        async def status():
            async with post(address) as got:
                return got.status

        late = asyncio.create_task(status())
        await asked.wait()
        assert await status() == 200
        overtaken.set()
        assert await late == 429
        assert await status() == 200
