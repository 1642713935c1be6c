"""A hand-off is good once, for one prompt, between workers that match."""

import asyncio
import os
import signal
import subprocess
import sys

import msgspec
import pytest

from splitserve.files import write_json
from tests.serving.client import Refused, prompt_of
from tests.serving.cluster import HASTY, cluster, until
from tests.serving.direct import direct, environment_of, request_of
from tests.tiny_model import write_tiny_model

PROMPT = prompt_of(40)


@pytest.fixture(scope="module")
def hasty(tiny_model):
    """Leases last 2 s, but nobody is given up for frozen."""
    deadlines = msgspec.structs.replace(HASTY, silence_s=60, frozen_s=60, call_s=20)
    settings = {"kv_blocks": 24, "block_size": 16}
    with cluster(tiny_model, "1P+1D", deadlines=deadlines, faults=True, **settings) as running:
        yield running


@pytest.fixture(scope="module")
def caller(hasty):
    with direct(hasty) as calls:
        yield calls


async def test_a_lease_that_nobody_claims_is_swept_while_idle(hasty, caller):
    before = hasty.total("leases_expired")
    for seed in range(3):
        caller.prefill(hasty.workers("prefill")[0], prompt_of(40, seed))
    await until(lambda: hasty.total("leases_expired") - before == 3)
    await hasty.clean()


async def test_a_request_that_decode_refuses_is_released_at_once(split):
    with split.fault("refuse"), pytest.raises(Refused, match="refused for a test"):
        await split.complete(PROMPT, 8)
    await split.clean()


@pytest.mark.parametrize("kind", ["used", "out of range", "another prompt's", "before a restart"])
async def test_nothing_is_decoded_from_a_stale_handoff(hasty, caller, reference, kind):
    expected = (await reference.complete(PROMPT, 10)).ids
    prefill, decode = hasty.workers()
    handoff = caller.prefill(prefill, prompt_of(40, 1) if kind == "another prompt's" else PROMPT)
    if kind == "used":
        assert caller.decode(decode, PROMPT, 10, handoff) == expected
    elif kind == "out of range":
        handoff["blocks"][0] = 10**6
    elif kind == "before a restart":
        os.kill(prefill.pid, signal.SIGKILL)
        await until(lambda: hasty.workers()[0].restarts > prefill.restarts)
        await hasty.whole()
    before = hasty.workers()[1]
    assert caller.decode(decode, PROMPT, 10, handoff) == expected
    after = hasty.workers()[1]
    assert after.handoffs_refused == before.handoffs_refused + 1
    assert after.kv_bytes_received == before.kv_bytes_received
    await hasty.clean()


def test_a_worker_refuses_a_token_outside_the_vocabulary(hasty, caller):
    [chunk] = caller.call(hasty.workers()[1], request_of([5, 10**6], 4))
    assert "vocabulary" in chunk["error"]


@pytest.mark.parametrize("point", ["claim", "read"])
async def test_a_lease_that_expired_is_recomputed(hasty, caller, same, point):
    prefill, decode = hasty.workers()
    with hasty.fault(f"hold-{point}"):
        task, _ = hasty.begin(PROMPT, 10, cache_salt=point)  # so that decode has none of it
        await hasty.held_at(point)
        os.kill(decode.pid, signal.SIGSTOP)
        try:
            await until(lambda: hasty.workers()[0].leases_expired > prefill.leases_expired)
            assert len(caller.prefill(prefill, prompt_of(380))["blocks"]) == 24  # all are reused
        finally:
            os.kill(decode.pid, signal.SIGCONT)
    await same(await task, PROMPT, 10)
    assert hasty.workers()[1].prefill_tokens >= decode.prefill_tokens + len(PROMPT)
    await hasty.clean()


async def test_a_slow_but_live_decode_worker_keeps_its_lease(hasty, same):
    prefill, decode = hasty.workers()
    with hasty.fault("hold-read"):
        task, _ = hasty.begin(PROMPT, 10)
        await hasty.held_at("read")
        await asyncio.sleep(1.5 * HASTY.lease_s)
    await same(await task, PROMPT, 10)
    assert hasty.workers()[0].leases_expired == prefill.leases_expired
    assert hasty.workers()[1].prefill_tokens == decode.prefill_tokens
    await hasty.clean()


@pytest.mark.parametrize("field", ["block_size", "weights_digest", "kv_dtype"])
async def test_a_worker_that_differs_is_refused_on_joining(hasty, same, tmp_path, field):
    deployment, replace = hasty.deployment, msgspec.structs.replace
    if field == "block_size":
        groups = [replace(g, engine=replace(g.engine, block_size=32)) for g in deployment.groups]
        deployment = replace(deployment, groups=tuple(groups))
    elif field == "weights_digest":
        deployment = replace(deployment, checkpoint=str(write_tiny_model(tmp_path / "m", seed=1)))
    else:
        deployment = replace(deployment, backend="emulated")
    write_json(tmp_path / "deployment.json", deployment)
    command = [sys.executable, "-P", "-m", "decode", "--deployment", tmp_path / "deployment.json"]
    joined = subprocess.run(
        command, env=environment_of(hasty), capture_output=True, text=True, timeout=60
    )
    expected = getattr(hasty.workers()[0].fingerprint, field)
    assert joined.returncode == 2
    for message in (joined.stderr, hasty.status().router.refused_workers[-1]):
        assert f"its {field} is " in message and f"the other workers' is {expected}" in message
    await same(await hasty.complete(PROMPT, 10), PROMPT, 10)
    await hasty.clean()
