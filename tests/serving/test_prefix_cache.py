"""The prefix cache as a client meets it: the same tokens, `usage`, salts, `status` and metrics."""

import asyncio

import aiohttp
import pytest

from tests.serving.client import prompt_of
from tests.serving.cluster import cluster

BLOCK = 16
# The fields that one prompt is sent with, in turn, and whether it is then found.
SALTS_AND_HITS = [
    ({"cache_salt": "a"}, False),
    ({"cache_salt": "b"}, False),
    ({}, False),
    ({"nvext": {"cache_salt": "a"}}, True),
    ({"cache_salt": "b"}, True),
    ({"nvext": {"cache_salt": "c"}}, False),
    ({}, True),
]


async def ask(served, prompt, max_tokens=4, **fields):
    """The answer's token ids, and how many of the prompt's were cached."""
    body = {"model": served.deployment.model, "prompt": prompt, "max_tokens": max_tokens}
    nvext = {"extra_fields": ["completion_token_ids"]} | fields.pop("nvext", {})
    body |= {"temperature": 0, "ignore_eos": True, "nvext": nvext} | fields
    async with aiohttp.request("POST", f"{served.url}/v1/completions", json=body) as got:
        answer = await got.json()
    usage = answer["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), max_tokens)
    return answer["nvext"]["completion_token_ids"], usage["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def uncached(tiny_model):
    with cluster(tiny_model, "1A", prefix_caching=False) as running:
        yield running


async def test_a_next_turn_computes_and_pulls_only_what_is_new(split, uncached):
    first = prompt_of(4 * BLOCK + 3, seed="turns")
    answer, num_cached = await ask(split, first, BLOCK + 4)
    assert num_cached == 0
    second = [*first, *answer, *prompt_of(BLOCK)]
    counters = ("prefill_tokens", "kv_bytes_received")
    before = [split.total(counter) for counter in counters]
    # Prefill has the first prompt's four blocks. Decode has one more, of the answer.
    assert await ask(split, second) == ((await ask(uncached, second))[0], 4 * BLOCK)
    computed, pulled = (split.total(c) - was for c, was in zip(counters, before, strict=True))
    assert computed == len(second) - 4 * BLOCK
    assert pulled == 2 * split.workers()[0].fingerprint.block_bytes
    await split.clean()


async def test_a_hand_off_whose_blocks_are_all_on_decode_reads_nothing(split):
    prompt = prompt_of(3 * BLOCK, seed="whole")
    answer, _ = await ask(split, prompt)
    before = split.total("kv_bytes_received")
    assert await ask(split, prompt) == (answer, 2 * BLOCK)
    assert split.total("kv_bytes_received") == before
    await split.clean()


async def test_chats_that_overflow_the_pool_get_the_tokens_of_no_cache(split, uncached):
    async def chat(served, seed):
        tokens, hits = prompt_of(2 * BLOCK, seed="system"), 0
        for turn in range(4):
            tokens += prompt_of(11 + seed, turn)
            answer, num_cached = await ask(served, tokens, 20, temperature=1.0, seed=seed)
            tokens, hits = tokens + answer, hits + num_cached
        return tokens, hits

    got, expected = [
        await asyncio.gather(*(chat(served, seed) for seed in range(6)))
        for served in (split, uncached)
    ]
    assert [tokens for tokens, _ in got] == [tokens for tokens, _ in expected]
    assert all(hits for _, hits in got) and not any(hits for _, hits in expected)
    await split.clean()


async def test_two_salts_never_hit_each_others_blocks_in_either_pool(split):
    prompt, answers = prompt_of(2 * BLOCK + 1, seed="salt"), set()
    block_bytes = split.workers()[0].fingerprint.block_bytes
    for fields, is_hit in SALTS_AND_HITS:
        before = split.total("kv_bytes_received")
        answer, num_cached = await ask(split, prompt, **fields)
        num_pulled = (split.total("kv_bytes_received") - before) / block_bytes
        assert (num_cached, num_pulled) == ((2 * BLOCK, 1) if is_hit else (0, 3)), fields
        answers.add(tuple(answer))
    assert len(answers) == 1


@pytest.mark.parametrize("salt", [7, ["a"], {"a": 1}, True])
async def test_a_salt_that_is_no_string_is_refused_and_not_ignored(split, salt):
    for fields in ({"cache_salt": salt}, {"nvext": {"cache_salt": salt}}):
        body = {"model": split.deployment.model, "prompt": [5, 6], "max_tokens": 1} | fields
        async with aiohttp.request("POST", f"{split.url}/v1/completions", json=body) as got:
            assert got.status == 400


async def test_a_chat_that_ends_at_a_stop_string_reports_its_cached_tokens(split):
    body = {"model": split.deployment.model, "temperature": 0, "max_tokens": 30}
    body["messages"] = [{"role": "user", "content": "Tell me about the harbour, and its boats."}]

    async def chat(**fields):
        url = f"{split.url}/v1/chat/completions"
        async with aiohttp.request("POST", url, json=body | fields) as got:
            return await got.json()

    text = (await chat())["choices"][0]["message"]["content"]
    usage = (await chat(stop=next(each for each in text if each.isalnum())))["usage"]
    assert usage["completion_tokens"] < 30
    num_cached = (usage["prompt_tokens"] - 1) // BLOCK * BLOCK
    assert usage["prompt_tokens_details"]["cached_tokens"] == num_cached > 0


async def test_cached_blocks_count_as_free_in_status_and_metrics(split, uncached):
    await ask(split, prompt_of(3 * BLOCK + 1, seed="status"))
    await split.clean()
    for worker in split.workers():
        assert 3 <= worker.blocks_cached <= worker.blocks_free == worker.blocks_total
    async with aiohttp.request("GET", f"{split.url}/metrics") as got:
        lines = (await got.text()).splitlines()
    assert len([line for line in lines if line.startswith("splitserve_kv_blocks_cached{")]) == 2
    assert uncached.total("blocks_cached") == 0


async def test_dynamos_kv_router_finds_the_worker_that_has_a_prefix():
    keys = {"backend": "emulated", "device": "h100", "router": "dynamo", "stock_mode": "kv"}
    with cluster("llama3.1-8b", "3P+1D", block_size=BLOCK, **keys) as served:
        await served.whole()
        asked = [(prompt_of(20 * BLOCK + 1, seed), f"salt{seed % 2}") for seed in range(10)]
        first = await asyncio.gather(*(ask(served, p, cache_salt=salt) for p, salt in asked))
        await asyncio.sleep(1)  # for the events to arrive
        assert sum(bool(worker.blocks_cached) for worker in served.workers("prefill")) > 1
        again = [await ask(served, prompt, cache_salt=salt) for prompt, salt in asked]
        assert again == [(answer, 20 * BLOCK) for answer, _ in first]
