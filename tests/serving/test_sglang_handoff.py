"""Our router before Dynamo's real SGLang handlers, with only the engine beneath them replaced."""

import asyncio
import json
import os
import signal
from collections import Counter

import msgspec
import psutil
import pytest

from deploy.launch import launched
from splitserve.config.deployment import Network
from tests.deploy.deployments import deployment_of
from tests.deploy.nvidia import install_nvidia_smi, needs_ai_dynamo, write_python
from tests.deploy.trtllm_python import answer_to
from tests.serving.client import Refused, prompt_of
from tests.serving.cluster import Cluster, until

pytestmark = needs_ai_dynamo

PROMPT = prompt_of(50)
NUM_RANKS = 4


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    return tmp_path_factory.mktemp("rooms")


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny_model, rooms):
    folder = tmp_path_factory.mktemp("sglang")
    with pytest.MonkeyPatch.context() as patch:
        install_nvidia_smi(folder, patch)
        patch.setenv("SGLANG_ROOMS", str(rooms))
        patch.setenv("SGLANG_PREFILL_RANKS", str(NUM_RANKS))
        deployment = deployment_of(
            f"1Pdep{NUM_RANKS}+2D",
            backend="sglang",
            checkpoint=str(tiny_model),
            network=Network(port=0),
            worker_python=write_python(folder, "sglang_handlers_python"),
        )
        with launched(deployment, folder) as running:
            yield Cluster(deployment, deployment, running, folder)


def held(rooms, role="*"):
    """The pids of the living workers that hold a request."""
    pids = [int(path.name.split("-")[1]) for path in rooms.glob(f"held-*-{role}-*")]
    return [pid for pid in pids if psutil.pid_exists(pid)]


async def nothing_is_held(served, rooms):
    await until(lambda: not held(rooms), 10)
    await until(lambda: not served.status().router.in_flight, 10)
    router = served.status().router
    assert (router.queued_tokens, router.held_tokens) == (0, 0)


@pytest.mark.parametrize("count", [1, 2, 20])
async def test_every_token_comes_once_from_decode(served, rooms, count):
    completion = await served.complete(PROMPT, count)
    assert completion.ids == answer_to(PROMPT, count)
    assert (completion.finish_reasons, completion.usage) == (["length"], (len(PROMPT), count))
    await nothing_is_held(served, rooms)
    router = served.status().router
    assert (router.migrations, router.local_prefills) == (0, 0)


async def test_prompts_take_the_ranks_in_turn_where_decode_looks_for_them(served, rooms):
    (rooms / "ranks").write_text("")
    answers = await asyncio.gather(*(served.complete(PROMPT, 3) for _ in range(2 * NUM_RANKS)))
    assert [each.ids for each in answers] == [answer_to(PROMPT, 3)] * (2 * NUM_RANKS)
    assert list(Counter((rooms / "ranks").read_text().split()).values()) == [2] * NUM_RANKS


@pytest.mark.parametrize("phase", ["prefilling", "decoding"])
async def test_a_hang_up_frees_both_sides(served, rooms, phase):
    if phase == "prefilling":
        (rooms / "hold").touch()
    task, completion = served.begin(PROMPT, 1900)
    await until(lambda: len(held(rooms)) == 2 if phase == "prefilling" else completion.ids)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    await until(lambda: not held(rooms), 3)
    (rooms / "hold").unlink(missing_ok=True)
    await nothing_is_held(served, rooms)


@pytest.mark.parametrize(("status", "told"), [(400, 400), (500, 503)])
async def test_an_engines_error_reaches_the_client_as_an_error(served, rooms, status, told):
    error = {"type": "abort", "status_code": status, "message": "no such grammar"}
    (rooms / "fail").write_text(json.dumps(error))
    try:
        with pytest.raises(Refused) as refusal:
            await served.complete(PROMPT, 5)
    finally:
        (rooms / "fail").unlink()
    assert refusal.value.status == told
    assert status == 500 or "no such grammar" in refusal.value.message
    await nothing_is_held(served, rooms)


@pytest.mark.parametrize(
    ("victim", "phase"),
    [("decode", "decoding"), ("decode", "prefilling"), ("prefill", "prefilling")],
)
async def test_a_killed_worker_loses_no_token_and_leaves_nobody_waiting(
    served, rooms, victim, phase
):
    await until(lambda: served.status().ready)
    if phase == "prefilling":
        (rooms / "hold").touch()
    task, completion = served.begin(PROMPT, 200)
    await until(lambda: len(held(rooms)) == 2 if phase == "prefilling" else completion.ids)
    [pid] = held(rooms, victim)
    os.kill(pid, signal.SIGKILL)
    (rooms / "hold").unlink(missing_ok=True)
    assert (await task).ids == answer_to(PROMPT, 200)
    await nothing_is_held(served, rooms)


async def test_requests_last_through_a_resplit_to_aggregated_and_back(served, rooms):
    await until(lambda: served.status().ready)
    done = asyncio.Event()

    async def load():
        while not done.is_set():
            assert (await served.complete(PROMPT, 60)).ids == answer_to(PROMPT, 60)

    loads = asyncio.gather(load(), load())
    for layout in ("1A", f"1Pdep{NUM_RANKS}+1D"):
        target = msgspec.structs.replace(served.deployment, groups=deployment_of(layout).groups)
        await asyncio.to_thread(served.running.resplit, target)
    done.set()
    await loads
    await nothing_is_held(served, rooms)
