"""What crosses from prefill to decode: the KV, the first token, text and sampling."""

import asyncio
import itertools

import pytest
from tokenizers import Tokenizer

from splitserve.byte_tokenizer import EOS_TOKEN_ID
from splitserve.config.spec import PoolSpec
from splitserve.engine.load import load_runner
from splitserve.engine.runner import Chunk, Sampling
from tests.serving.client import Refused, prompt_of
from tests.serving.cluster import cluster

BLOCK = 16


@pytest.fixture(scope="module")
def prompt_where(tiny_model):
    """Finds a prompt whose first two greedy tokens pass a test."""
    runner = load_runner(tiny_model, weights="bf16", num_blocks=1, block_size=BLOCK)

    def find(wanted):
        for seed in itertools.count():
            prompt = prompt_of(6, seed)
            [first] = runner.run([Chunk(prompt, 0, [0], Sampling())])
            [second] = runner.run([Chunk([first], len(prompt), [0], Sampling())])
            if wanted([first, second]):
                return prompt
        return None

    return find


@pytest.fixture(scope="module")
def text_of(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json")).decode


@pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 100])
async def test_the_first_token_comes_once_around_block_boundaries(split, same, length):
    prompt = prompt_of(length)
    await same(await split.complete(prompt, 20), prompt, 20)
    await split.clean()


async def assert_decodes_from_transferred_bytes(split, expected):
    prompt, [before] = prompt_of(40), split.workers("decode")
    assert (await split.complete(prompt, 12, cache_salt="sound")).ids == expected
    [after] = split.workers("decode")
    assert after.kv_bytes_received - before.kv_bytes_received == 3 * after.fingerprint.block_bytes
    assert after.prefill_tokens == before.prefill_tokens
    with split.fault("corrupt"):
        spoiled = (await split.complete(prompt, 12, cache_salt="spoiled")).ids
    assert spoiled[0] == expected[0] and spoiled != expected


async def test_decode_uses_the_transferred_bytes_and_does_not_recompute(split, reference):
    expected = (await reference.complete(prompt_of(40), 12)).ids
    await assert_decodes_from_transferred_bytes(split, expected)


async def test_decode_uses_the_transferred_bytes_in_gpu_memory(tiny_model):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    on_gpu = {"device": "h100", "devices": 1, "backend": "embedded", "kv_blocks": 24}
    with cluster(tiny_model, "1A", block_size=BLOCK, **on_gpu) as alone:
        expected = (await alone.complete(prompt_of(40), 12)).ids
    with cluster(tiny_model, "1P+1D", faults=True, block_size=BLOCK, **on_gpu) as split:
        await assert_decodes_from_transferred_bytes(split, expected)


async def test_the_first_token_does_not_wait_for_the_transfer_nor_do_other_streams(split, same):
    with split.fault("slow"):
        other, flowing = split.begin(prompt_of(5), 200)
        while len(flowing.ids) < 2:
            await asyncio.sleep(0.005)
        with split.fault("hold-read"):
            task, held = split.begin(prompt_of(20), 8)
            await split.held_at("read")
            seen = len(flowing.ids)
            while not held.ids or len(flowing.ids) < seen + 5:
                await asyncio.sleep(0.005)
            assert len(held.ids) == 1
    await same(await task, prompt_of(20), 8)
    await same(await other, prompt_of(5), 200)


@pytest.mark.parametrize(("max_tokens", "num_transfers"), [(1, 0), (2, 1)])
async def test_a_one_token_request_needs_no_handoff(split, same, max_tokens, num_transfers):
    before = split.total("transfers_done")
    await same(await split.complete(prompt_of(20), max_tokens), prompt_of(20), max_tokens)
    assert split.total("transfers_done") - before == num_transfers
    await split.clean()


@pytest.mark.parametrize(
    ("ignore_eos", "length", "reason"), [(False, 1, "stop"), (True, 9, "length")]
)
async def test_eos_as_the_first_token(split, same, prompt_where, ignore_eos, length, reason):
    prompt = prompt_where(lambda tokens: tokens[0] == EOS_TOKEN_ID)
    completion = await split.complete(prompt, 9, ignore_eos=ignore_eos)
    assert (len(completion.ids), completion.finish_reasons) == (length, [reason])
    await same(completion, prompt, 9, ignore_eos=ignore_eos)
    await split.clean()


async def test_a_stop_string_that_begins_in_prefills_token(split, same, prompt_where, text_of):
    prompt = prompt_where(lambda tokens: all(text_of([token]).isalnum() for token in tokens))
    options = {"stop": [(await split.complete(prompt, 2)).text], "ignore_eos": False}
    completion = await split.complete(prompt, 30, **options)
    assert (completion.text, completion.finish_reasons) == ("", ["stop"])
    await same(completion, prompt, 30, **options)
    await split.clean()


async def test_a_character_that_begins_in_prefills_token(split, same, prompt_where, text_of):
    prompt = prompt_where(
        lambda tokens: len(text := text_of(tokens)) == 1 and "\xa0" < text < "\u0800"
    )
    completion = await split.complete(prompt, 2)
    assert completion.text == text_of(completion.ids) and len(completion.text) == 1
    await same(completion, prompt, 2)
    await split.clean()


async def test_a_seed_gives_the_same_tokens_split_in_a_crowd_and_after_preemption(crowded, same):
    prompt, options = prompt_of(30), {"temperature": 1, "seed": 7, "top_k": 50, "top_p": 0.95}
    alone = await crowded.complete(prompt, 150, **options)
    await same(alone, prompt, 150, **options)
    before = crowded.total("preemptions")
    with crowded.fault("hold-decode-step"):
        crowd = asyncio.gather(*(crowded.complete(prompt, 150, **options) for _ in range(6)))
        while (await crowded.look()).workers[-1].in_flight < 6:
            await asyncio.sleep(0.01)
    assert await crowd == [alone] * 6
    assert crowded.total("preemptions") > before
    assert (await crowded.complete(prompt, 150, **options | {"seed": 8})).ids != alone.ids
    await crowded.clean()


async def test_without_a_seed_answers_differ(split):
    first, second = [await split.complete(prompt_of(9), 30, temperature=1) for _ in range(2)]
    assert first.ids != second.ids


@pytest.mark.parametrize("smaller", ["prefill", "decode"])
async def test_the_smaller_pool_sets_the_limit_and_cannot_deadlock(tiny_model, same, smaller):
    limit = 7 * BLOCK
    pools = {"kv_blocks": 64, "block_size": BLOCK, smaller: PoolSpec(kv_blocks=7)}
    with cluster(tiny_model, "1P+1D", faults=True, **pools) as small:
        for length, max_tokens in ((limit, 1), (limit + 1, 1), (limit - 1, 2)):
            with pytest.raises(Refused, match=f"400.*context length is {limit} tokens"):
                await small.complete(prompt_of(length), max_tokens)
        assert small.total("prefill_tokens") == 0
        for length, max_tokens in ((limit - 1, 1), (limit - 2, 2)):
            await same(
                await small.complete(prompt_of(length), max_tokens), prompt_of(length), max_tokens
            )
        # Together they fill the pool, and each then needs one block more.
        prompts = [prompt_of(4 * BLOCK - 1), prompt_of(3 * BLOCK - 1)]
        with small.fault("slow"):
            answers = await asyncio.gather(*(small.complete(prompt, 20) for prompt in prompts))
        for prompt, answer in zip(prompts, answers, strict=True):
            await same(answer, prompt, 20)
        await small.clean()
