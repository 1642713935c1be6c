"""CPU time, memory and ports of a deployment's processes."""

import asyncio
import contextlib

import aiohttp
import psutil


def cpu_s(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def thread_cpu_s(pid):
    return {t.id: t.user_time + t.system_time for t in psutil.Process(pid).threads()}


def family_memory_bytes():
    """This process and all below it, with shared pages counted once."""
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


async def dynamos_own_url(served, pid):
    """The frontend's other HTTP port, behind the gate."""
    for each in psutil.Process(pid).net_connections("tcp4"):
        url = f"http://127.0.0.1:{each.laddr.port}"
        if each.status == psutil.CONN_LISTEN and url != served.url:
            try:
                async with asyncio.timeout(1), aiohttp.request("GET", f"{url}/v1/models"):
                    return url
            except (aiohttp.ClientError, TimeoutError):
                continue
    raise AssertionError("Dynamo's frontend has no HTTP port")
