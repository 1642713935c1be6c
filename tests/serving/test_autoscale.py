import asyncio

from msgspec import structs

from harness.autoscale.settings import Counts
from harness.autoscale.supervised import SupervisedFleet
from tests.serving.client import prompt_of
from tests.serving.cluster import cluster, until

PROMPT = prompt_of(40)


async def test_rescaling_keeps_tokens_exact_and_outlives_a_worker_that_never_starts(
    tiny_model, tmp_path
):
    with cluster(tiny_model, "1P+1A", devices=3) as served:
        fleet, done = SupervisedFleet(served.running, served.deployment), asyncio.Event()
        expected = await served.complete(PROMPT, 200)
        assert fleet.read()[0].totals == (1, 40, 0, 1, 200, 0)

        async def load():
            while not done.is_set():
                assert await served.complete(PROMPT, 200) == expected

        async def shows(*states):
            while [(each.role.letter, each.state) for each in (await served.look()).workers] != [
                *states
            ]:
                await asyncio.sleep(0.1)

        async with asyncio.timeout(120), asyncio.TaskGroup() as tasks:
            for _ in range(3):
                tasks.create_task(load())
            fleet.scale(Counts(0, 2))
            await shows(("A", "ready"), ("A", "ready"))
            await until(lambda: served.workers()[1].in_flight)
            fleet.scale(Counts(0, 1))
            await shows(("A", "ready"))
            groups = Counts(1, 1).on(served.deployment.groups)
            served.running.rescale(
                structs.replace(served.deployment, groups=groups, checkpoint=str(tmp_path))
            )
            await shows(("P", "down"), ("A", "ready"))
            assert fleet.read()[0].ready == (0, 1)
            fleet.scale(Counts(0, 1))
            await shows(("A", "ready"))
            done.set()
        await served.clean()
        assert (served.status().layout, served.status().router.migrations) == ("1A", 0)
