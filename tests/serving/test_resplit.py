import asyncio
import itertools

import msgspec
import pytest

from harness.resolve import replan
from splitserve.errors import BadInput, RunFailed
from tests.serving.client import prompt_of
from tests.serving.cluster import cluster

PROMPT = prompt_of(40)
# The plan would give each layout settings of its own, and so new workers.
GIVEN = {"max_batch_size": 64, "max_num_tokens": 2048, "stream_interval": 1}


@pytest.mark.parametrize(
    ("keys", "layouts"),
    [
        ({}, ["2P+1D", "1P+2A", "1A", "1P+1D"]),
        ({"router": "dynamo"}, ["2P+1D"]),
        (
            {"backend": "emulated", "device": "h100", "devices": 3, "oversubscribe": False} | GIVEN,
            ["2P+1D"],
        ),
    ],
    ids=["embedded", "stock router", "emulated"],
)
async def test_the_layout_changes_under_load_with_exact_tokens(tiny_model, keys, layouts):
    model = "llama3.1-8b" if "backend" in keys else tiny_model
    with cluster(model, "1P+2D", **keys) as served:
        expected, done = await served.complete(PROMPT, 30), asyncio.Event()
        stayer = served.workers("prefill")[0].pid

        async def load():
            for count in itertools.count():
                if done.is_set():
                    return count
                assert await served.complete(PROMPT, 30) == expected
                await asyncio.sleep(0.03)
            return None

        loads = asyncio.gather(load(), load())
        for index, layout in enumerate(layouts):
            await served.resplit(layout)
            status = served.status()
            roles = [
                (role.letter, len(list(same)))
                for role, same in itertools.groupby(w.role for w in status.workers)
            ]
            assert (
                status.layout == "+".join(f"{count}{letter}" for letter, count in roles) == layout
            )
            assert index or stayer in [worker.pid for worker in status.workers]
        done.set()
        assert min(await loads) > 0
        await served.clean()
        before = served.total("transfers_done")
        assert await served.complete(PROMPT, 30) == expected
        assert served.total("transfers_done") == before + 1


async def test_a_resplit_that_cannot_be_done_leaves_the_old_layout_serving(tiny_model, tmp_path):
    with cluster(tiny_model, "1A", devices=1, oversubscribe=False) as served:
        with pytest.raises(BadInput, match="needs 2 devices"):
            await served.resplit("1P+1D")
        shared = msgspec.structs.replace(served.spec, oversubscribe=True)
        target = replan(shared, served.deployment, "1P+1D")
        broken = msgspec.structs.replace(target, checkpoint=str(tmp_path))
        with pytest.raises(RunFailed, match=r"config\.json.*the layout is 1A again"):
            served.running.resplit(broken)
        assert [worker.role for worker in served.workers()] == ["aggregated"]
        await served.clean()
