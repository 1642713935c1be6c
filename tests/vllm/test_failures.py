"""Real vLLM workers that are killed, and layouts that change under load."""

import asyncio

import psutil
import pytest

from tests.deploy.served import eventually, family_of, is_alive, kill, prose
from tests.serving.cluster import until


@pytest.fixture(scope="module")
def expected(reference, tokenizer):
    """Three prompts, each with one worker's answer of 60 tokens."""

    async def answers():
        prompts = [prose(tokenizer, 40 + start, start) for start in range(3)]
        found = await asyncio.gather(*(reference.complete(prompt, 60) for prompt in prompts))
        return list(zip(prompts, found, strict=True))

    return asyncio.run(answers())


async def test_prefill_is_killed_in_mid_stream_and_in_mid_prompt(split, expected):
    (first, first_answer), (second, second_answer), _ = expected
    [worker], decoder = split.workers("prefill"), engine_core_of(*split.workers("decode"))
    streaming, answer = split.begin(first, 60)
    await until(lambda: len(answer.ids) > 3, 60)
    decoder.suspend()  # or the answer may end first
    try:
        psutil.Process(worker.pid).suspend()
        waiting, _ = split.begin(second, 60)
        await until(lambda: split.status().router.queued_tokens, 20)
        killed = kill(worker)
        assert len(answer.ids) < 60
    finally:
        decoder.resume()
    assert [await streaming, await waiting] == [first_answer, second_answer]
    split.assert_recovers(killed)
    before = split.counters("decode")
    assert await split.complete(first, 60, cache_salt="after the kill") == first_answer
    assert (split.counters("decode") - before)["external_kv_transfer"] == len(first)


async def test_the_only_decode_worker_is_killed_in_mid_stream(split, expected):
    """The streams wait for its successor, and go on where they were."""
    moved = split.status().router.migrations
    tasks, answers = zip(*(split.begin(prompt, 60) for prompt, _ in expected), strict=True)
    await until(lambda: all(len(answer.ids) > 3 for answer in answers), 60)
    [worker] = split.workers("decode")
    killed = kill(worker)
    assert all(len(answer.ids) < 60 for answer in answers)
    assert await asyncio.gather(*tasks) == [answer for _, answer in expected]
    assert split.status().router.migrations >= moved + 3
    # vLLM frees a prompt that was computed for the dead worker only when its lease ends.
    eventually(lambda: not split.counters("prefill")["kv_cache_usage_perc"])
    split.assert_recovers(killed)


def engine_core_of(worker):
    [core] = [process for process in family_of(worker) if "EngineCor" in process.name()]
    return core


async def test_a_hung_engine_is_restarted_and_a_slow_one_is_not(split, expected):
    """With the default times. To its canary, a paused engine looks like one with a queue."""
    prompt, answer = expected[0]
    prefill, decode = before = split.workers()
    slow, hung = map(engine_core_of, before)
    for core in (slow, hung):
        core.suspend()
    task, _ = split.begin(prompt, 60)
    await until(lambda: {worker.state for worker in split.workers()} == {"stalled"}, 60)
    await asyncio.sleep(60)
    slow.resume()
    assert await task == answer
    split.assert_recovers([hung])
    restarts = [worker.restarts for worker in split.workers()]
    assert restarts == [prefill.restarts, decode.restarts + 1]


def test_a_hybrid_answers_with_kv_from_either_worker(deployment, tokenizer):
    deployment.resplit("1P+1A")
    deployment.assert_answers_the_openai_client()
    before = deployment.counters("aggregated")

    async def burst():
        await asyncio.gather(*(deployment.complete(prose(tokenizer, 200, n), 2) for n in range(8)))

    asyncio.run(burst())
    deployment.assert_nothing_is_held()
    counted = deployment.counters("aggregated") - before
    assert counted["external_kv_transfer"] and counted["local_compute"]
    assert counted["external_kv_transfer"] + counted["local_compute"] == 8 * 200


async def test_a_resplit_under_load_loses_no_token(split, expected):
    old = [process for worker in split.workers() for process in family_of(worker)]
    resplit = asyncio.create_task(asyncio.to_thread(split.resplit, "2A"))

    async def client(start):
        count = 0
        while not resplit.done():
            prompt, answer = expected[(start + count) % len(expected)]
            assert await split.complete(prompt, 60) == answer
            count += 1
        return count

    counts = await asyncio.gather(client(0), client(1), resplit)
    assert min(counts[:2]) > 1
    assert not any(map(is_alive, old))
    split.assert_nothing_is_held()


async def test_two_aggregated_workers_share_the_requests(deployment, expected):
    deployment.resplit("2A")
    deployment.assert_answers_the_openai_client()
    before = [deployment.counters_of(worker) for worker in deployment.workers()]
    answers = await asyncio.gather(*(deployment.complete(prompt, 60) for prompt, _ in expected))
    assert answers == [answer for _, answer in expected]
    for worker, earlier in zip(deployment.workers(), before, strict=True):
        assert (deployment.counters_of(worker) - earlier)["generation_tokens_total"] >= 60
    deployment.assert_nothing_is_held()
