import asyncio

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.client import Refused, prompt_of


async def scrape(cluster):
    async with aiohttp.request("GET", f"{cluster.url}/metrics") as answer:
        families = text_string_to_metric_families(await answer.text())
    totals = {}
    for sample in (sample for family in families for sample in family.samples):
        key = (sample.name.removeprefix("splitserve_"), sample.labels.get("reason"))
        totals[key] = totals.get(key, 0) + sample.value
    return totals


async def test_metrics_follow_the_requests(split):
    before = await scrape(split)
    await split.complete(prompt_of(40), 5)
    try:
        await split.complete(prompt_of(1000), 5)
    except Refused as refusal:
        assert refusal.status == 400
    after = await scrape(split)
    grown = {key: after[key] - before.get(key, 0) for key in after}
    assert grown["transfer_bytes_total", None] == 3 * split.workers()[0].fingerprint.block_bytes
    assert grown["transfer_seconds_total", None] > 0
    assert grown["ttft_seconds_count", None] == grown["tpot_seconds_count", None] == 1
    assert grown["refusals_total", "invalid"] == 1 and grown["migrations_total", None] == 0
    assert after["kv_blocks", None] == after["kv_blocks_free", None] == 48
    assert any(name.startswith("dynamo_frontend") for name, _ in after)


async def test_a_request_can_ask_where_its_time_went(split):
    with split.fault("slow"):  # every step takes at least 10 ms
        stages = (await split.complete(prompt_of(90), 11)).stages
    assert set(stages) == {"route_ms", "queue_ms", "prefill_ms", "handoff_ms", "decode_ms"}
    assert stages["prefill_ms"] >= 30 and stages["handoff_ms"] + stages["decode_ms"] >= 90


async def test_the_router_warns_of_transfers_far_slower_than_planned(split):
    with split.fault("slow-read"):
        for _ in range(10):
            await asyncio.gather(*(split.complete(prompt_of(5), 2) for _ in range(16)))
            if split.status().router.warnings:
                break
    [warning] = split.status().router.warnings
    assert "KV transfers take at least" in warning
    assert (await scrape(split))["warnings", None] == 1


async def test_the_router_learns_that_steps_are_slow(split):
    with split.fault("slow"):
        await split.complete(prompt_of(5), 250)
    assert split.status().router.decode_slowdown > 1.5
