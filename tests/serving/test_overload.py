"""Too much load is refused with a 429; what is admitted is served. Speed is in the benchmark."""

import asyncio
import itertools

import pytest

from benchmarks.traffic import Traffic
from harness.plan.api import plan_layout
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.serving.client import Refused, prompt_of
from tests.serving.cluster import cluster

EMULATED = {"backend": "emulated", "device": "rtx-pro-6000", "devices": 2}


async def burst(served, count, prompt_tokens, max_tokens):
    requests = (served.complete(prompt_of(prompt_tokens, i), max_tokens) for i in range(count))
    outcomes = await asyncio.gather(*requests, return_exceptions=True)
    refused = [each for each in outcomes if isinstance(each, Exception)]
    assert all(isinstance(each, Refused) and each.status == 429 for each in refused), refused
    assert all("bound of" in each.message or "queue is full" in each.message for each in refused)
    assert all(len(each.ids) == max_tokens for each in outcomes if each not in refused)
    assert 0 < len(refused) < count
    return len(refused)


@pytest.mark.parametrize(("layout", "decode_bound"), [("1P+1D", "tpot"), ("2A", "ttft")])
async def test_a_burst_is_shed_whether_prefill_or_decode_is_the_limit(layout, decode_bound):
    bounds = {"ttft_ms": 1000, "tpot_ms": 60, "max_batch_size": 8}
    with cluster("llama2-70b", layout, **EMULATED, **bounds) as served:
        for_prefill = await burst(served, 60, 1000, 1)
        refusals = served.status().router.refusals
        assert refusals["ttft"] + refusals.get("held_off", 0) == for_prefill
        await served.clean()
        for_decode = await burst(served, 200, 4, 30)
        refusals = served.status().router.refusals
        assert sum(refusals.values()) == for_prefill + for_decode and refusals[decode_bound]
        await served.clean()


async def test_without_bounds_the_queue_is_still_bounded(tiny_model):
    with cluster(tiny_model, "1A", faults=True, max_batch_size=2, max_queued=3) as served:
        with served.fault("hold-decode-step"):
            shedding = asyncio.create_task(burst(served, 20, 8, 4))
            router = (await served.look()).router
            while sum(router.refusals.values()) + router.in_flight < 20 or router.in_flight > 5:
                assert not shedding.done()
                router = (await served.look()).router
        # The worker has one request or two, if it answered the first prompt soon enough.
        assert await shedding in (15, 16) and served.status().router.refusals["queue_full"]
        await served.clean()
        batch = [prompt_of(8, seed) for seed in range(20)]  # an idle deployment takes them all
        answer = await served.complete(batch, 40, nvext={})
        assert len(answer.other_texts) == 19 and answer.usage == (20 * 8, 20 * 40)


async def test_nine_tenths_of_the_planned_rate_is_not_refused():
    """The plan runs its decode workers close to the TPOT bound, which admission must allow."""
    keys = EMULATED | {"devices": 4, "workload": "250:280", "scenario": "interactive"}
    planned = plan_layout(Spec(model="llama2-70b", **keys), parse_layout("1P+3D"))
    with cluster("llama2-70b", "1P+3D", groups=planned.groups, **keys) as served:
        traffic = Traffic(served, itertools.repeat((prompt_of(250), 280)))
        outcomes = await traffic.offer(0.9 * planned.row.qps, 13)  # an answer takes about 10 s
        errors = [each.error for each in outcomes if each.error]
        await traffic.abandon()
    assert len(outcomes) > 100 and errors == []


async def test_replicas_share_one_endpoint_under_the_served_name():
    keys = EMULATED | {"replicas": 2, "served_model_name": "prod"}
    with cluster("llama2-70b", "1P+1D", **keys) as served:
        await served.whole()
        answers = await asyncio.gather(*(served.complete(prompt_of(9, i), 8) for i in range(8)))
        assert [len(each.ids) for each in answers] == [8] * 8
        assert [worker.generated_tokens > 0 for worker in served.workers()] == [True] * 4
        with pytest.raises(Refused, match="404"):
            await served.complete(prompt_of(9), 8, model="llama2-70b")
