"""One real split, 1P+1D, against one vLLM worker. Nothing here restarts a worker: CI runs it."""

import asyncio
import contextlib
from ipaddress import ip_address

import openai
import psutil
import pytest
import torch
import transformers

from tests.deploy.served import MODEL, eventually, family_of, paused, prose
from tests.serving.cluster import until

# SmolLM2-135M in fp32: 30 layers of K and V, with 3 heads of 64.
KV_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4
BLOCK = 32


def test_it_answers_the_openai_client(split):
    split.assert_answers_the_openai_client()
    split.assert_nothing_is_held()


async def test_the_kv_comes_over_nixl_and_is_not_recomputed(split, tokenizer):
    before = {role: split.counters(role) for role in ("prefill", "decode")}
    await split.complete(prose(tokenizer, 4 * BLOCK), 4, cache_salt="not cached yet")
    split.assert_nothing_is_held()
    prefill, decode = (split.counters(role) - before[role] for role in before)
    assert (prefill["local_compute"], prefill["generation_tokens_total"]) == (4 * BLOCK, 1)
    assert decode["nixl_bytes_transferred_count"] == 1
    assert decode["nixl_bytes_transferred_sum"] == 4 * BLOCK * KV_BYTES_PER_TOKEN
    assert (decode["external_kv_transfer"], decode["local_compute"]) == (4 * BLOCK, 0)
    assert decode["generation_tokens_total"] == 4


def test_idle_workers_answer_canaries_that_hold_and_move_no_kv(split):
    before = {role: split.counters(role) for role in ("prefill", "decode")}
    eventually(lambda: all((split.counters(role) - before[role])["canaries"] for role in before))
    split.assert_nothing_is_held()
    assert not (split.counters("decode") - before["decode"])["nixl_bytes_transferred_count"]


def test_every_thread_of_a_worker_stays_on_its_cores_and_none_spins(split):
    for worker in split.workers():
        threads = [
            psutil.Process(thread.id) for each in family_of(worker) for thread in each.threads()
        ]
        cores = psutil.Process(worker.pid).cpu_affinity()
        assert all(thread.cpu_affinity() == cores for thread in threads)
        # A thread that spins is runnable at every look, however busy the machine is.
        for thread in threads:
            eventually(lambda thread=thread: thread.status() != psutil.STATUS_RUNNING)


async def test_greedy_answers_equal_one_workers(split, reference, tokenizer):
    lengths = (1, 2, BLOCK - 1, BLOCK, BLOCK + 1, 100, 300)
    prompts = [prose(tokenizer, length, start) for start, length in enumerate(lengths)]
    got, expected = await asyncio.gather(
        *(asyncio.gather(*(each.complete(p, 16) for p in prompts)) for each in (split, reference))
    )
    assert got == expected
    assert [answer.usage for answer in got] == [(length, 16) for length in lengths]


async def test_a_seeded_answer_is_one_sample(split, reference, tokenizer):
    prompt = prose(tokenizer, 6)

    def sample(served):
        return asyncio.gather(
            *(served.complete(prompt, 12, temperature=1.5, seed=seed) for seed in range(8))
        )

    got, expected = await asyncio.gather(sample(split), sample(reference))
    assert got == expected
    assert len({answer.ids[0] for answer in got}) > 2  # so the first token really is drawn


async def test_an_unseeded_answer_goes_on_from_the_token_that_was_sent(
    split, smol_model, tokenizer
):
    """Prefill and decode draw different first tokens here, which a shared seed would hide."""
    model = transformers.AutoModelForCausalLM.from_pretrained(smol_model, dtype=torch.float32)

    def two_best(ids):
        return set(model(torch.tensor([ids])).logits[0, -1].topk(2).indices.tolist())

    prompt = tokenizer.encode("The largest cities of the United States are Chicago,").ids
    after = {first: two_best([*prompt, first]) for first in two_best(prompt)}
    assert not set.intersection(*after.values())  # so half of all spliced answers would show
    draws = (split.complete(prompt, 2, temperature=2, top_k=2) for _ in range(32))
    answers = [answer.ids for answer in await asyncio.gather(*draws)]
    assert {first for first, _ in answers} == set(after)
    assert all(second in after[first] for first, second in answers)


async def test_one_token_an_eos_first_and_stop_strings(split, reference, tokenizer):
    async def same(prompt, max_tokens, **options):
        answers = (
            each.complete(prompt, max_tokens, ignore_eos=False, **options)
            for each in (split, reference)
        )
        got, expected = await asyncio.gather(*answers)
        assert got == expected
        return got.text, got.finish_reasons

    counting = tokenizer.encode("one, two, three,").ids
    assert await same(counting, 1) == (" four", ["length"])
    assert await same(counting, 20, stop=[" six"]) == (" four, five,", ["stop"])
    assert await same(counting, 20, stop=["our"]) == (" f", ["stop"])
    answered = tokenizer.encode(
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        "<|im_end|>\n<|im_start|>user\nWhat is the capital of France?<|im_end|>\n"
        "<|im_start|>assistant\nThe capital of France is Paris."
    ).ids
    for max_tokens in (1, 20):
        assert await same(answered, max_tokens) == ("", ["stop"])
    split.assert_nothing_is_held()


@pytest.mark.parametrize("phase", ["prefill", "hand-off", "decode"])
async def test_a_client_that_hangs_up_leaves_no_block_held(split, tokenizer, phase):
    [prefill], [decode] = split.workers("prefill"), split.workers("decode")
    before = split.counters()
    held = {"prefill": prefill, "hand-off": decode}.get(phase)
    with paused(held) if held else contextlib.nullcontext():
        task, answer = split.begin(prose(tokenizer, 100), 900)
        reached = {
            "prefill": lambda: split.status().router.queued_tokens,
            "hand-off": lambda: split.counters("prefill")["kv_cache_usage_perc"],
            "decode": lambda: len(answer.ids) > 3,
        }[phase]
        await until(reached, 60)
        assert bool(answer.ids) == (phase == "decode")
        task.cancel()
        await asyncio.sleep(1)  # for the hang-up to reach the router in this phase
    split.assert_nothing_is_held()
    assert (split.counters() - before)["generation_tokens_total"] < 300


def test_an_engines_refusal_reaches_the_client(split):
    """Only vLLM checks stop tokens against the vocabulary, and these are its words."""
    options = {"model": MODEL, "prompt": "Hello", "extra_body": {"stop_token_ids": [10**6]}}
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="out-of-vocab"):
            split.client.completions.create(stream=stream, **options)
    split.assert_nothing_is_held()
    split.assert_answers_the_openai_client()


def test_nothing_listens_beyond_loopback(split):
    pids = {process.pid for process in split.processes()}
    listening = [
        each.laddr for each in psutil.net_connections() if each.pid in pids and not each.raddr
    ]
    assert len(listening) > 6

    def is_loopback(text):
        address = ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    assert [each for each in listening if not is_loopback(each.ip)] == []
