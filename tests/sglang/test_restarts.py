"""Real SGLang workers that are killed, and other layouts."""

import asyncio
import time

import pytest

from router.workers.cached_blocks import SENT_PERIOD_S
from tests.deploy.served import MODEL, family_of, kill, prose
from tests.serving.cluster import until
from tests.sglang.served import CHUNK


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_worker_is_killed_in_mid_stream_and_in_mid_prompt(split, tokenizer, greedy, role):
    """Whatever needs it waits for its successor. The other worker serves on, and holds nothing."""
    prompts = prose(tokenizer, 40), prose(tokenizer, 5 * CHUNK, 1)
    [victim], before = split.workers(role), split.workers()
    streaming, answer = split.begin(prompts[0], 100)
    await until(lambda: len(answer.ids) > 3, 60)
    counted = split.counters()
    waiting, unanswered = split.begin(prompts[1], 8, cache_salt=role)
    await until(lambda: (split.counters() - counted)["prefill_compute"] >= CHUNK, 60)
    killed = kill(victim)
    assert len(answer.ids) < 100 and not unanswered.ids
    answers = await asyncio.gather(streaming, waiting)
    assert [each.ids for each in answers] == [greedy(prompts[0], 100), greedy(prompts[1], 8)]
    split.assert_recovers(killed)
    restarts = [worker.restarts + (worker.role == role) for worker in before]
    assert [worker.restarts for worker in split.workers()] == restarts


def test_a_hung_scheduler_fails_its_canary(split):
    schedulers = [p for w in split.workers() for p in family_of(w) if "scheduler" in p.name()]
    for scheduler in schedulers:
        scheduler.suspend()
    try:
        asyncio.run(until(lambda: {worker.state for worker in split.workers()} == {"stalled"}, 90))
    finally:
        for scheduler in schedulers:
            scheduler.resume()
    split.assert_recovers([])


async def test_one_aggregated_worker_gives_the_same_answers(deployment, tokenizer, greedy):
    deployment.resplit("1A")
    deployment.assert_answers_the_openai_client()
    prompt = prose(tokenizer, 2 * CHUNK + 50, 4)
    assert (await deployment.complete(prompt, 8)).ids == greedy(prompt, 8)
    deployment.assert_nothing_is_held()


def test_kv_events_return_a_prompt_to_the_worker_that_has_it(deployment, tokenizer):
    def num_cached(start):
        answer = deployment.client.completions.create(
            model=MODEL, prompt=prose(tokenizer, 70, start), max_tokens=3
        )
        details = answer.usage.prompt_tokens_details
        return (details and details.cached_tokens) or 0

    deployment.resplit("2A")
    assert [num_cached(start) for start in (11, 12)] == [0, 0]  # idle workers take turns
    # Each time it is the turn of the worker that lacks it, and only the events tell which has it.
    time.sleep(2.5 * SENT_PERIOD_S)
    assert [num_cached(start) for start in (12, 12, 11, 11)] == [64] * 4
