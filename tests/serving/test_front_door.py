"""The endpoint with several frontends and routers, and with none of the latter."""

import asyncio
import os
import signal
import socket
from pathlib import Path

import aiohttp
import psutil
import pytest

from splitserve.errors import BadInput
from splitserve.runtime.multiplex import SWITCH
from splitserve.runtime.ports import listen, send_without_delay
from tests.serving.client import Refused, prompt_of
from tests.serving.cluster import HASTY, cluster, until

EMULATED = {"backend": "emulated", "device": "h100", "devices": 2}
MODEL = "llama3.1-8b"


def processes(served, kind):
    return [each for each in served.status().processes if each.name.startswith(kind)]


async def test_each_of_two_frontends_and_two_routers_serves_and_status_counts_them_all():
    with cluster(MODEL, "1P+1D", frontends=2, routers=2, **EMULATED) as served:
        await served.whole()
        frontends = processes(served, "frontend")
        assert [each.name for each in frontends] == ["frontend-0", "frontend-1"]
        for stopped in frontends:  # the other must take every connection
            os.kill(stopped.pid, signal.SIGSTOP)
            try:
                await asyncio.gather(*(served.complete(prompt_of(9, n), 4) for n in range(6)))
            finally:
                os.kill(stopped.pid, signal.SIGCONT)
        await until(lambda: served.status().router.num_routers == 2)
        router = served.status().router
        assert (router.completed, router.stages.num_requests) == (12, 12)
        async with aiohttp.request("GET", f"{served.url}/metrics") as got:
            lines = (await got.text()).splitlines()
        name = "splitserve_completed_requests"
        completed = [float(x.split()[-1]) for x in lines if x.startswith(name)]
        assert len(completed) == 2 and min(completed) > 0
        await served.resplit("2A")
        await served.clean()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
async def test_routers_are_one_queue_and_outlive_any_one_of_them(signal_number):
    keys = EMULATED | {"routers": 2, "max_batch_size": 2, "ttft_ms": 60_000, "deadlines": HASTY}
    with cluster(MODEL, "1A", **keys) as served:
        for router in processes(served, "router"):  # one of them is the one that dispatches
            await served.whole()
            await until(lambda: served.status().router.num_routers == 2)
            asking = [served.begin(prompt_of(9, n), 150)[0] for n in range(6)]
            await until(lambda: served.status().router.waiting == 4)
            assert served.total("in_flight") <= 2
            os.kill(router.pid, signal_number)
            assert [len(each.ids) for each in await asyncio.gather(*asking)] == [150] * 6
        await served.clean()


def test_several_stock_frontends_are_refused():
    with (
        pytest.raises(BadInput, match="our router"),
        cluster(MODEL, "1A", **EMULATED, frontends=2, router="dynamo"),
    ):
        pass


async def test_while_the_router_is_out_of_discovery_clients_are_told_to_retry(monkeypatch):
    """With the workers called through Dynamo, as on several machines."""
    monkeypatch.setenv(SWITCH, "0")
    with cluster(MODEL, "1P+1D", **EMULATED) as served:
        with pytest.raises(Refused, match=r"400.*999999.*outside the vocabulary"):
            await served.complete([5, 999_999], 4)
        assert len((await served.complete(prompt_of(9), 4)).ids) == 4
        [router] = processes(served, "router")
        discovery = Path(psutil.Process(router.pid).environ()["DYN_FILE_KV"])
        entries = list(discovery.rglob("*router*"))
        assert entries
        for entry in entries:
            entry.unlink(missing_ok=True)
        body, seen = {"model": MODEL, "prompt": [5], "max_tokens": 1}, []
        async with asyncio.timeout(60):
            while 503 not in seen or seen[-1] != 200:
                async with aiohttp.request(
                    "POST", f"{served.url}/v1/completions", json=body
                ) as got:
                    seen.append(got.status)
                    assert got.status == 200 or (got.status, got.headers["retry-after"]) == (
                        503,
                        "1",
                    )
                await asyncio.sleep(0.05)


def test_a_port_can_be_made_to_send_without_delay():
    with listen("127.0.0.1", 0) as listener:
        send_without_delay()
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
