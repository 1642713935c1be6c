"""After a 429, the gate refuses like requests by itself for a moment."""

import asyncio

from aiohttp import web

from router.http.hold_off import HOLD_OFF_S, HoldOff
from splitserve.errors import Overloaded
from tests.router.gated import post


def test_a_hold_off_ends_and_spares_smaller_requests_and_other_tenants():
    hold_off = HoldOff()
    assert hold_off.refusal(0, "a", 1000) is None
    hold_off.begin(1, 0, "a", 1000, "why")
    assert hold_off.refusal(1, "a", 1000) == "why"
    assert hold_off.refusal(1, "a", 500) is hold_off.refusal(1, "b", 1000) is None
    assert hold_off.refusal(1 + HOLD_OFF_S, "a", 1000) is None
    hold_off.end(1)
    assert hold_off.refusal(1, "a", 1000) is None and hold_off.num_refused == 1


async def test_the_gate_repeats_a_429_without_asking_again(gated, monkeypatch):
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


async def test_a_429_that_an_answer_has_overtaken_is_not_repeated(gated, monkeypatch):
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
