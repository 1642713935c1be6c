import asyncio
import random
import uuid
from unittest import mock

import pytest
import uvloop

from splitserve.errors import BadInput, RunFailed, Unavailable
from splitserve.runtime import multiplex
from splitserve.runtime.dynamo_adapter import Unreachable
from tests.serving.cluster import until


async def client_of(handler):
    path = uuid.uuid4().hex
    client = multiplex.MultiplexedClient(None, path)
    client.server = multiplex.listen(multiplex._address(path, 0), handler)
    return client


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_every_call_gets_its_own_chunks_in_order_and_a_stopped_one_is_cancelled(run):
    """Seeded. Some bodies are far larger than one read of the socket."""
    running = set()

    async def count(body, send):
        running.add(body["seed"])
        try:
            for number in range(body["count"]):
                send({"seed": body["seed"], "number": number, "size": len(body["token_ids"])})
                await asyncio.sleep(0.001 * (number % 3))
            if body["hangs"]:
                await asyncio.Future()
        finally:
            running.remove(body["seed"])

    async def ask(client, seed):
        rng = random.Random(seed)
        size, total, hangs = rng.choice([0, 5, 4000, 900_000]), rng.randint(1, 9), seed % 3 == 0
        await asyncio.sleep(rng.random() / 100)
        body = {"seed": seed, "count": total, "token_ids": bytes(size), "hangs": hangs}
        call = client.call(0, body)
        for number in range(rng.randint(0, total) if hangs else total):
            assert await call.next() == {"seed": seed, "number": number, "size": size}
        if hangs:
            call.stop()
        else:
            assert await call.next() is None and await call.next() is None

    async def check():
        client = await client_of(count)
        await asyncio.gather(*(ask(client, seed) for seed in range(150)))
        await until(lambda: not running, 10)
        assert not client._connection(0).calls

    run(check())


@pytest.mark.parametrize(
    ("raised", "seen"), [(BadInput, BadInput), (RunFailed, Unavailable), (KeyError, Unavailable)]
)
async def test_an_error_follows_the_chunks_before_it(raised, seen):
    async def fail(body, send):
        send({})
        raise raised("why")

    call = (await client_of(fail)).call(0, {})
    assert await call.next() == {}
    with pytest.raises(seen, match="why"):
        await call.next()


async def test_a_lost_connection_ends_its_calls_on_both_sides_and_the_next_call_reconnects():
    cancelled = asyncio.Event()

    async def hang(body, send):
        send({})
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    client = await client_of(hang)
    call = client.call(0, {})
    await call.next()
    client._connection(0)._transport.abort()
    with pytest.raises(Unavailable) as error:
        await call.next()
    assert not isinstance(error.value, Unreachable)  # it may have run
    await asyncio.wait_for(cancelled.wait(), 10)
    assert await client.call(0, {}).next() == {}


async def test_a_worker_that_has_gone_is_unreachable():
    with pytest.raises(Unreachable):
        await multiplex.MultiplexedClient(None, uuid.uuid4().hex).call(0, {}).next()


@pytest.mark.parametrize(
    ("host", "switch", "is_used"),
    [("127.0.0.1", "", True), ("127.0.0.1", "0", False), ("10.0.0.1", "", False), ("", "", False)],
)
async def test_it_is_used_only_on_one_machine(monkeypatch, host, switch, is_used):
    monkeypatch.setenv("DYN_TCP_RPC_HOST", host)
    monkeypatch.setenv(multiplex.SWITCH, switch)
    runtime = mock.AsyncMock(endpoint=lambda path: mock.AsyncMock())
    client = await multiplex.multiplexed_client(runtime, "a.b.c")
    assert isinstance(client, multiplex.MultiplexedClient) == is_used
