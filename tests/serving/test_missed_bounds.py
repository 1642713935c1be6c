"""What an operator sees of an overload, with several frontends and routers."""

import asyncio
import json
import re

import aiohttp

from deploy.targets.alerts import alert_files
from deploy.targets.dashboard import dashboard_files
from harness.cli.status import show
from harness.endpoint_status import ask_endpoint, samples_in
from harness.plan.api import plan_layout
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.serving.client import Refused, prompt_of
from tests.serving.cluster import cluster

KEYS = {"backend": "emulated", "device": "rtx-pro-6000", "devices": 2, "workload": "1000:4"}
KEYS |= {"ttft_ms": 1000, "tpot_ms": 200, "max_seq_len": 4096, "prefix_caching": True}
KEYS |= {"max_queued": 2}  # refuses at once, which is when a frontend holds off more


async def flood(served):
    """Until frontends refuse some by themselves. Returns whether each request was refused."""

    async def send(seed):
        try:
            await served.complete(prompt_of(1500, seed), 4, user="someone-private")
        except Refused as refusal:
            assert refusal.status == 429
            return True
        return False

    sent = []
    async with asyncio.timeout(30):
        while (await served.look()).router.refusals.get("held_off", 0) < 20:
            for _ in range(150):
                sent.append(asyncio.create_task(send(len(sent))))
                await asyncio.sleep(0.005)
    return await asyncio.gather(*sent)


async def test_an_overloaded_deployment_stays_ready_and_says_what_it_misses_and_why(capsys):
    groups = plan_layout(Spec(model="llama2-70b", **KEYS), parse_layout("1P+1D")).groups
    with cluster("llama2-70b", "1P+1D", groups=groups, frontends=2, routers=2, **KEYS) as served:
        await served.whole()
        show(served.status(), as_json=False)
        assert capsys.readouterr().out.splitlines()[0].endswith(": ready")

        refusals = await flood(served)
        num_sent, num_refused = len(refusals), sum(refusals)
        async with asyncio.timeout(10):  # a frontend tells of those that it held off each second
            while sum((own := await served.look()).traffic.outcomes.values()) < num_sent:
                await asyncio.sleep(0.1)
        remote = await asyncio.to_thread(ask_endpoint, served.url)
        async with aiohttp.request("GET", f"{served.url}/health") as answer:
            assert answer.status == 200
        async with aiohttp.request("GET", f"{served.url}/metrics") as answer:
            metrics = await answer.text()

    assert num_refused > 0.8 * num_sent
    assert remote.router.refusals == own.router.refusals
    for status in (own, remote):
        show(status, as_json=True)
        document = json.loads(capsys.readouterr().out)
        traffic = document["traffic"]
        assert document["ready"] and traffic["missed"]
        assert traffic["outcomes"]["refused"] == num_refused
        assert traffic["within_bounds"] == traffic["outcomes"]["within"] / num_sent
        assert (traffic["seen"]["prompt_tokens"], traffic["planned"]["prompt_tokens"]) == (
            1500,
            1000,
        )
        show(status, as_json=False)
        text = capsys.readouterr().out
        assert "ready, but missing its bounds" in " ".join(text.split())
        assert "why: more load than planned" in text and "the bound is p99 1,000 ms" in text
        assert "why: longer prompts than planned: 1,500 tokens against 1,000" in text
        assert "longer answers" not in text and "workers missing" not in text

    shipped = "".join((alert_files() | dashboard_files()).values())
    named = set(re.findall(r"splitserve_(\w+)", shipped))
    assert len(named) > 20 and named - set(samples_in(metrics)) == set()
    assert "someone-private" not in metrics
