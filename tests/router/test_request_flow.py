"""Each contract's traps, with workers that answer as Dynamo's handlers do."""

import asyncio

import msgspec
import pytest

from router.request_flow import serve_request
from splitserve.config.deployment import Deadlines
from splitserve.errors import BadInput, CannotMove, Overloaded, Unavailable
from splitserve.runtime.dynamo_adapter import Unreachable
from splitserve.runtime.requests import BYPASS
from tests.router.fake_workers import FakeDeployment

KV = {"kv_transfer_params": {"remote_block_ids": [4]}}
EOS = 2


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("router.retries._LONGEST_PAUSE_S", 0.001)


async def vllm_prefill(request):
    yield {"token_ids": [99], "disaggregated_params": KV}


async def trtllm_prefill(request):
    first = 10 + len(request["token_ids"])
    yield {"token_ids": [first], "finish_reason": "length", "disaggregated_params": KV}


async def decode(request):
    """Token N of a sequence is 10 + N, whoever computes it."""
    start, count = 10 + len(request["token_ids"]), request["stop_conditions"]["max_tokens"]
    for token in range(start, start + count - 1):
        yield {"token_ids": [token]}
    yield {"token_ids": [start + count - 1], "finish_reason": "length"}


def failing(outcome, after=0):
    """A worker that gives so many tokens, and then raises or yields `outcome`."""

    async def generate(request):
        for token in range(after):
            yield {"token_ids": [10 + len(request["token_ids"]) + token]}
        if isinstance(outcome, Exception):
            raise outcome
        yield outcome

    return generate


@pytest.mark.parametrize("count", [1, 2, 5])
async def test_vllms_prefill_token_is_never_sent(count):
    served = FakeDeployment("vllm", "1P+1D", [vllm_prefill], [decode])
    assert await served.ask(count) == list(range(13, 13 + count))
    [request] = served.decodes[0].requests
    assert request["prefill_result"] == {"disaggregated_params": KV}
    assert BYPASS not in request["annotations"]


async def test_an_eos_first_from_vllms_decode_ends_the_answer():
    eos = failing({"token_ids": [EOS], "finish_reason": "stop", "stop_reason": EOS})
    served = FakeDeployment("vllm", "1P+1D", [vllm_prefill], [eos])
    assert await served.ask(9) == [EOS]
    assert [chunk.get("finish_reason") for chunk in served.chunks] == ["stop"]


@pytest.mark.parametrize("reason", ["error", "error: no outputs", {"error": "no outputs"}])
async def test_an_engines_error_is_no_normal_end(reason):
    broken = failing({"token_ids": [], "finish_reason": reason})
    served = FakeDeployment("vllm", "1A", [], [broken])
    with pytest.raises(Unavailable, match="its engine failed"):
        await served.ask(5)
    assert not served.chunks and len(served.decodes[0].requests) == 7


@pytest.mark.parametrize("backend", ["vllm", "trtllm"])
async def test_a_moved_stream_loses_and_repeats_no_token(backend):
    prefill = vllm_prefill if backend == "vllm" else trtllm_prefill
    served = FakeDeployment(backend, "1P+2D", [prefill], [failing(Unavailable("x"), 3), decode])
    assert await served.ask(8, {"min_tokens": 8}) == list(range(13, 21))
    [request] = served.decodes[1].requests
    assert request["stop_conditions"] == {"max_tokens": 5, "min_tokens": 5}


@pytest.mark.parametrize("holds", [False, True])
async def test_the_first_token_waits_for_decode_only_if_the_plan_holds_it(holds):
    sent_before_decode = []

    async def watching(request):
        sent_before_decode.extend(served.tokens)
        async for chunk in decode(request):
            yield chunk

    served = FakeDeployment("trtllm", "1P+1D", [trtllm_prefill], [watching])
    before = served.state.deployment
    groups = (before.groups[0], msgspec.structs.replace(before.groups[1], holds_first_token=holds))
    served.state.adopt(msgspec.structs.replace(before, groups=groups))
    assert await served.ask(3) == [13, 14, 15]
    assert sent_before_decode == ([] if holds else [13])


async def test_a_hang_up_in_prefill_still_has_vllms_kv_fetched():
    may_answer = asyncio.Event()

    async def slow_prefill(request):
        await may_answer.wait()
        yield await anext(vllm_prefill(request))

    served = FakeDeployment("vllm", "1P+1D", [slow_prefill], [decode])
    asking = asyncio.create_task(served.ask(500))
    while not served.prefills[0].requests:
        await asyncio.sleep(0)
    asking.cancel()
    await asyncio.sleep(0)
    may_answer.set()
    with pytest.raises(asyncio.CancelledError):
        await asking
    assert len(served.decodes[0].requests) == 1 and not served.chunks


async def test_a_request_that_decode_refuses_is_refused_at_once_and_its_kv_fetched():
    async def strict(request):
        if request["sampling_options"]:
            raise BadInput("no such penalty")
        yield {"token_ids": [13], "finish_reason": "length"}

    served = FakeDeployment("vllm", "1P+1D", [vllm_prefill], [strict])
    with pytest.raises(BadInput, match="no such penalty"):
        await served.ask(5, sampling_options={"presence_penalty": 1})
    fetched = [request["prefill_result"] for request in served.decodes[0].requests]
    assert fetched == [{"disaggregated_params": KV}] * 2 and not served.chunks


async def test_a_dead_decode_worker_that_is_still_listed_costs_no_second_prefill():
    served = FakeDeployment("vllm", "1P+2D", [vllm_prefill], [failing(Unreachable("x")), decode])
    assert await served.ask(2) == [13, 14]
    assert [len(each.requests) for each in served.prefills + served.decodes] == [1, 1, 1]


async def test_while_the_only_prefill_worker_fails_decode_prefills():
    served = FakeDeployment("vllm", "1P+1D", [failing(Unreachable("x"))], [decode])
    assert await served.ask(2) == [13, 14]
    assert BYPASS in served.decodes[0].requests[0]["annotations"]


async def test_calls_that_no_worker_takes_are_retried_for_a_time_and_not_a_count():
    dead = failing(Unreachable("x"))
    served = FakeDeployment("vllm", "1A", [], [dead], deadlines=Deadlines(vacancy_s=0.3))
    with pytest.raises(Unavailable):
        await served.ask(2)
    assert len(served.decodes[0].requests) > 7


async def test_a_client_cannot_say_where_its_prompt_is_computed():
    served = FakeDeployment("sglang", "1A", [], [decode])
    await served.ask(2, annotations=[BYPASS], bootstrap_info={"bootstrap_room": 1})
    [request] = served.decodes[0].requests
    assert request["annotations"] == [] and "bootstrap_info" not in request


@pytest.mark.parametrize(
    "fields",
    [
        {"sampling_options": {"guided_decoding": {"regex": "a"}}},
        {"sampling_options": {"presence_penalty": 1}},
        {"output_options": {"logprobs": 0}},
    ],
)
async def test_an_emulation_refuses_what_needs_a_models_logits(fields):
    with pytest.raises(BadInput, match="is not supported; this engine's options are temperature"):
        await FakeDeployment("emulated", "1A", [], [decode]).ask(3, **fields)


async def test_min_tokens_above_max_tokens_is_refused_before_any_prefill():
    served = FakeDeployment("vllm", "1P+1D", [vllm_prefill], [decode])
    with pytest.raises(BadInput, match="min_tokens is 50"):
        await served.ask(3, {"min_tokens": 50})
    assert not served.prefills[0].requests


async def test_a_vllm_worker_on_two_machines_has_one_workers_queue():
    async def silent(request):
        await asyncio.Future()
        yield

    engine = {"max_batch_size": 16}
    served = FakeDeployment("vllm", "1Adep16", [], [silent, silent], engine=engine, max_queued=2)
    body = {"token_ids": [1], "stop_conditions": {"max_tokens": 2}}
    asking = [asyncio.create_task(serve_request(served.state, body, print)) for _ in range(19)]
    with pytest.raises(Overloaded, match="the queue is full"):
        await asyncio.wait_for(asking[-1], 10)
    assert not any(task.done() for task in asking[:-1])


@pytest.mark.parametrize(
    ("option", "value"), [("guided_decoding", {"regex": "a+"}), ("presence_penalty", 1)]
)
async def test_an_answer_that_vllm_could_not_resume_fails_with_the_cause(option, value):
    served = FakeDeployment("vllm", "2A", [], [failing(Unavailable("x"), 3), decode])
    with pytest.raises(CannotMove, match=f"its router failed.*{option[:6]}"):
        await served.ask(8, sampling_options={option: value}, num_answered=1)
    with pytest.raises(CannotMove, match=f"worker .* failed.*{option[:6]}"):
        await served.ask(8, sampling_options={option: value})
    assert served.tokens == [13, 14, 15] and not served.decodes[1].requests


async def test_kv_that_may_have_expired_is_computed_again_and_not_handed_to_vllm():
    async def prefill_while_decode_restarts(request):
        if len(served.prefills[0].requests) == 1:
            worker.is_usable = False
            asyncio.get_running_loop().call_later(0.1, setattr, worker, "is_usable", True)
        yield {"token_ids": [99], "disaggregated_params": {"n": len(served.prefills[0].requests)}}

    prefills, deadlines = [prefill_while_decode_restarts], Deadlines(lease_s=0.05)
    served = FakeDeployment("vllm", "1P+1D", prefills, [decode], deadlines=deadlines)
    [worker] = served.state.workers.decode_workers()
    assert await served.ask(2) == [13, 14]
    [request] = served.decodes[0].requests
    assert request["prefill_result"]["disaggregated_params"] == {"n": 2}
