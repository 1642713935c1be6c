"""An answer with options is the same after a hand-off, a preemption, a cache hit or a failure."""

import asyncio
import json
import os
import re
import signal
import subprocess

import openai
import psutil
import pytest

from deploy.supervisor.reaper import MARK
from splitserve.runtime.child import CONTROL_FD
from tests.serving import application
from tests.serving.client import Refused, prompt_of
from tests.serving.cluster import HASTY, cluster, until

PROMPT = prompt_of(40)
SAMPLED = {"temperature": 1, "seed": 3}
PATTERN = "[a-f]{20}-[0-9]{40}"
OPTIONS = {
    "presence": {"presence_penalty": 2},
    "frequency": {"frequency_penalty": -1},
    "repetition": {"repetition_penalty": 1.9},
    "min_p": {"min_p": 0.5, **SAMPLED},
    "logprobs": {"logprobs": 2},
    "grammar": {"guided_regex": PATTERN, "ignore_eos": False},
}
PENALIZED = {"presence_penalty": 2, "frequency_penalty": 0.5, "logprobs": 1, **SAMPLED}
EVERYTHING = PENALIZED | OPTIONS["grammar"] | {"repetition_penalty": 1.2, "min_tokens": 30}


@pytest.mark.parametrize("name", OPTIONS)
async def test_an_option_changes_the_answer_and_a_handoff_does_not(split, same, name):
    options = OPTIONS[name]
    completion = await split.complete(PROMPT, 64, **options)
    await same(completion, PROMPT, 64, **options)
    without = {key: value for key, value in options.items() if key != next(iter(options))}
    assert completion != await split.complete(PROMPT, 64, **without)


async def test_no_stop_token_comes_before_the_least_length(split, same):
    ids = (await split.complete(PROMPT, 6)).ids
    for place in (0, ids.index(ids[-1])):
        stops = {"stop_token_ids": [ids[place]], "ignore_eos": False}
        assert (await split.complete(PROMPT, 9, min_tokens=place, **stops)).ids == ids[: place + 1]
        longer = await split.complete(PROMPT, 9, min_tokens=place + 1, **stops)
        assert longer.ids[:place] == ids[:place] and longer.ids[place] != ids[place]
        await same(longer, PROMPT, 9, min_tokens=place + 1, **stops)


async def test_options_last_through_preemptions(crowded, same):
    before = crowded.total("preemptions")
    with crowded.fault("slow"):
        prompts = [prompt_of(30, seed) for seed in range(7)]
        answers = await asyncio.gather(*(crowded.complete(p, 64, **EVERYTHING) for p in prompts))
    assert crowded.total("preemptions") > before
    for prompt, answer in zip(prompts, answers, strict=True):
        assert re.fullmatch(PATTERN, answer.text) and len(answer.logprobs) == len(answer.ids)
        await same(answer, prompt, 64, **EVERYTHING)
    await crowded.clean()


async def test_choices_have_their_own_seeds_and_stop_strings(split, reference):
    options = {"guided_regex": "[a-h]{30}", "ignore_eos": False, "stop": ["a"], "temperature": 2}
    got = await split.complete(PROMPT, 32, n=4, seed=8, **options)
    alone = [await reference.complete(PROMPT, 32, seed=8 + index, **options) for index in range(4)]
    texts = [got.text, *(got.other_texts[index] for index in (1, 2, 3))]
    assert texts == [each.text for each in alone] and len(set(map(len, texts))) > 1
    greedy = await split.complete(PROMPT, 5, n=2)
    assert greedy.text == greedy.other_texts[1] == (await split.complete(PROMPT, 5)).text
    await split.clean()


async def test_a_hang_up_ends_every_choice(split):
    with split.fault("slow"):
        task, completion = split.begin(prompt_of(5), 300, n=3, **SAMPLED)
        await until(lambda: len(completion.other_texts) == 2)
        task.cancel()
        await split.clean(timeout_s=2)


async def test_a_bad_schema_is_a_400_that_names_the_cause_and_harms_nobody(split, same):
    chain = [{"$ref": f"#/d/{link + 1}"} for link in range(9990)]
    late = [({"$ref": "#"}, "no text matches it"), ({"$ref": "#/d/0", "d": chain}, "not exist")]
    restarts = [each.restarts for each in (*split.workers(), *split.status().processes)]
    with split.fault("slow"), openai.OpenAI(base_url=f"{split.url}/v1", api_key="none") as client:
        task, completion = split.begin(prompt_of(9), 100, **PENALIZED)
        await asyncio.to_thread(application.check_bad_schemas, client, split.spec.model)
        for schema, cause in late:
            with pytest.raises(Refused, match=f"400.*{cause}"):
                await split.complete(PROMPT, 9, guided_json=schema, ignore_eos=False)
    await task
    await same(completion, prompt_of(9), 100, **PENALIZED)
    await split.clean()
    assert [each.restarts for each in (*split.workers(), *split.status().processes)] == restarts


async def test_a_schema_may_come_as_a_format_or_as_text(split):
    schema = {"enum": [["é", None]]}
    for options in (
        {"response_format": application.format_of(schema)},
        {"guided_json": json.dumps(schema)},
        {"guided_choice": ['["é", null]']},
    ):
        completion = await split.complete(PROMPT, 40, ignore_eos=False, **options)
        assert json.loads(completion.text) == ["é", None]


@pytest.fixture(scope="module")
def fragile(tiny_model):
    """It caches prefixes, and holds the first token so that decode's repeat is what is sent."""
    settings = {"prefix_caching": True, "block_size": 16, "hold_first_token": True}
    with cluster(tiny_model, "1P+2D", deadlines=HASTY, faults=True, **settings) as running:
        yield running


async def test_options_last_through_a_cache_hit(fragile, same):
    for computed in (len(PROMPT), len(PROMPT) % 16):
        before = fragile.total("prefill_tokens", "prefill")
        await same(await fragile.complete(PROMPT, 64, **EVERYTHING), PROMPT, 64, **EVERYTHING)
        assert fragile.total("prefill_tokens", "prefill") - before == computed


async def disturb(cluster, victim, options):
    """The answer, of which `victim()` kills a process midway."""
    await cluster.whole()
    with cluster.fault("slow"):
        task, completion = cluster.begin(PROMPT, 300, **options)
        await until(lambda: len(completion.ids) >= 5)
        with cluster.fault("hold-decode-step"):
            assert not completion.finish_reasons
            os.kill(victim(), signal.SIGKILL)
    return await task


async def test_an_answer_moves_exactly_when_its_worker_dies(fragile, same):
    def busy():
        return next(each.pid for each in fragile.workers("decode") if each.in_flight)

    await same(await disturb(fragile, busy, EVERYTHING), PROMPT, 300, **EVERYTHING)


async def test_an_answer_with_penalties_moves_exactly_to_another_router(fragile, same):
    [first] = [each.pid for each in fragile.status().processes if each.name == "router"]
    original = psutil.Process(first)
    environment = original.environ()
    del environment[CONTROL_FD], environment[MARK]  # the second is none of the supervisor's
    with subprocess.Popen(original.cmdline(), env=environment) as second:
        try:
            # The frontend takes the routers in turn: wait until the first misses a request.
            counts = [None, fragile.status().router.completed]
            while counts[-1] != counts[-2]:
                await fragile.complete(PROMPT, 1)
                counts.append(fragile.status().router.completed)

            def busy():
                return first if fragile.status().router.in_flight else second.pid

            await same(await disturb(fragile, busy, PENALIZED), PROMPT, 300, **PENALIZED)
        finally:
            second.kill()
