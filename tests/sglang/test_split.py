"""One real split, 1P+1D. Nothing here restarts a worker: CI runs it."""

import asyncio
import contextlib

import openai
import pytest

from tests.deploy.served import MAX_SEQ_LEN, MODEL, paused, prose
from tests.serving.cluster import until
from tests.sglang.served import CHUNK

# SmolLM2-135M in fp32: 30 layers of K and V, with 3 heads of 64.
KV_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4
PAGE = 32


def test_it_answers_the_openai_client(split):
    split.assert_answers_the_openai_client()
    split.assert_nothing_is_held()


async def test_greedy_answers_equal_transformers_for_prompts_of_several_chunks(
    split, tokenizer, greedy
):
    lengths = (1, PAGE, PAGE + 1, CHUNK + 1, 2 * CHUNK + 50)
    prompts = [prose(tokenizer, length, start) for start, length in enumerate(lengths)]
    answers = await asyncio.gather(*(split.complete(prompt, 8) for prompt in prompts))
    assert [answer.ids for answer in answers] == [greedy(prompt, 8) for prompt in prompts]
    assert [answer.usage for answer in answers] == [(length, 8) for length in lengths]


async def test_the_kv_comes_over_nixl_and_is_not_recomputed(split, tokenizer):
    before, length = split.counters("prefill"), 2 * CHUNK + PAGE
    await split.complete(prose(tokenizer, length), 4, cache_salt="not cached yet")
    await until(lambda: (split.counters("prefill") - before)["kv_transfer_total_mb_count"], 30)
    prefill = split.counters("prefill") - before
    assert prefill["kv_transfer_total_mb_count"] == 1
    assert prefill["kv_transfer_total_mb_sum"] == pytest.approx(length * KV_BYTES_PER_TOKEN / 2**20)
    assert prefill["prefill_compute"] >= length
    assert not split.counters("decode")["prefill_compute"]


def test_a_cached_prefix_changes_no_token_and_is_not_shared_between_salts(split, tokenizer):
    def ask(salt):
        options = {"max_tokens": 4, "temperature": 0, "extra_body": {"cache_salt": salt}}
        answer = split.client.completions.create(
            model=MODEL, prompt=prose(tokenizer, 70), **options
        )
        details = answer.usage.prompt_tokens_details
        return answer.choices[0].text, (details and details.cached_tokens) or 0

    texts, num_cached = zip(*map(ask, "aab"), strict=True)
    assert len(set(texts)) == 1 and num_cached == (0, 2 * PAGE, 0)


async def test_one_token_an_eos_first_and_stop_strings(split, tokenizer):
    async def answer(prompt, max_tokens, **options):
        got = await split.complete(
            tokenizer.encode(prompt).ids, max_tokens, ignore_eos=False, **options
        )
        return got.text, got.finish_reasons

    assert await answer("one, two, three,", 1) == (" four", ["length"])
    assert await answer("one, two, three,", 20, stop=[" six"]) == (" four, five,", ["stop"])
    answered = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        "<|im_end|>\n<|im_start|>user\nWhat is the capital of France?<|im_end|>\n"
        "<|im_start|>assistant\nThe capital of France is Paris."
    )
    for max_tokens in (1, 20):
        assert await answer(answered, max_tokens) == ("", ["stop"])
    split.assert_nothing_is_held()


@pytest.mark.parametrize("phase", ["before prefill", "before decode", "between chunks", "decode"])
async def test_a_client_that_hangs_up_leaves_nothing_held(split, tokenizer, phase):
    [prefill], [decode] = split.workers("prefill"), split.workers("decode")
    before = split.counters()
    held = {"before prefill": prefill, "before decode": decode}.get(phase)
    length = 6 * CHUNK if phase == "between chunks" else 40
    with paused(held) if held else contextlib.nullcontext():
        task, answer = split.begin(prose(tokenizer, length), 250, cache_salt=phase)
        reached = {
            "between chunks": lambda: (split.counters() - before)["prefill_compute"] >= CHUNK,
            "decode": lambda: len(answer.ids) > 3,
        }.get(phase, lambda: split.status().router.held_tokens)
        await until(reached, 60)
        assert bool(answer.ids) == (phase == "decode")
        task.cancel()
        await asyncio.sleep(1)  # for the hang-up to reach the router in this phase
    split.assert_nothing_is_held()
    assert (split.counters() - before)["decode"] < 100
    assert [worker.restarts for worker in split.workers()] == [prefill.restarts, decode.restarts]


async def test_a_request_may_fill_the_context_to_its_last_token(split, tokenizer):
    for num_answered in (5, 1):
        length = MAX_SEQ_LEN - num_answered
        answer = await split.complete(prose(tokenizer, length), num_answered)
        assert (answer.usage, answer.finish_reasons) == ((length, num_answered), ["length"])


def test_an_engines_refusal_reaches_the_client(split):
    """Only the engine reads a grammar in its own dialect."""
    options = {"model": MODEL, "prompt": "Hello", "extra_body": {"guided_grammar": "root ::= ("}}
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="grammar"):
            split.client.completions.create(stream=stream, **options)
    split.assert_nothing_is_held()
