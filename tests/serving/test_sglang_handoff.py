"""Our router before Dynamo's real SGLang handlers, with only the engine beneath them replaced."""

import asyncio
import functools
import json
import os
import shutil
import signal
from collections import Counter

import msgspec
import openai
import psutil
import pytest
from tokenizers import Tokenizer

from deploy.launch import launched
from splitserve.config.deployment import Network
from tests.deploy.deployments import deployment_of
from tests.deploy.nvidia import install_nvidia_smi, needs_ai_dynamo, write_python
from tests.deploy.trtllm_python import answer_to
from tests.serving.application import NAMED, TOOLS, user
from tests.serving.client import Refused, prompt_of
from tests.serving.cluster import Cluster, until

pytestmark = needs_ai_dynamo

PROMPT = prompt_of(50)
NUM_RANKS = 4
TOOLS_TEMPLATE = "{% if tools %}{{ tools | tojson }} Call one in <tool_call>.{% endif %}"
THINKING_TEMPLATE = "{% if enable_thinking %}<think>\n{% endif %}"


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    return tmp_path_factory.mktemp("rooms")


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny_model, rooms):
    folder = tmp_path_factory.mktemp("sglang")
    checkpoint = shutil.copytree(tiny_model, folder / "model")
    settings = json.loads((checkpoint / "tokenizer_config.json").read_text())
    settings["chat_template"] = TOOLS_TEMPLATE + settings["chat_template"] + THINKING_TEMPLATE
    (checkpoint / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.MonkeyPatch.context() as patch:
        install_nvidia_smi(folder, patch)
        patch.setenv("SGLANG_ROOMS", str(rooms))
        patch.setenv("SGLANG_PREFILL_RANKS", str(NUM_RANKS))
        deployment = deployment_of(
            f"1Pdep{NUM_RANKS}+2D",
            backend="sglang",
            checkpoint=str(checkpoint),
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


@pytest.fixture
def chat(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        yield functools.partial(client.chat.completions.create, model=served.deployment.model)


def test_logprobs_come_back_and_a_schema_reaches_decode(chat, rooms):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    answer = chat(
        messages=[{"role": "user", "content": "hi"}],
        max_tokens=7,
        logprobs=True,
        response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
    )
    entries = answer.choices[0].logprobs.content
    ids = [int(entry.token.removeprefix(" w")) for entry in entries]
    assert len(ids) == 7
    assert [entry.logprob for entry in entries] == pytest.approx([-each / 1000 for each in ids])
    assert json.loads(json.loads((rooms / "options-decode").read_text())["json_schema"]) == schema


def test_a_tool_is_called_and_its_result_taken_streamed_and_not(chat, rooms, tiny_model):
    tools = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
    asked = {"messages": [{"role": "user", "content": "When?"}], "tools": tools, "max_tokens": 99}
    said = '<tool_call>{"name": "tide", "arguments": {"pier": 2}}</tool_call>'
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    (rooms / "say").write_text(json.dumps(tokenizer.encode(said).ids))
    try:
        message = chat(**asked).choices[0].message
        deltas = [each.choices[0].delta for each in chat(**asked, stream=True) if each.choices]
    finally:
        (rooms / "say").unlink()
    streamed = [call for delta in deltas for call in delta.tool_calls or ()]
    for [call] in (message.tool_calls, streamed):
        assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"pier": 2})
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "14:20"}
    asked["messages"] += [message.model_dump(), result]
    assert chat(**asked | {"max_tokens": 3}).choices[0].message.content


def test_reasoning_comes_apart_and_a_grammar_begins_after_it(chat, rooms, tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    asked = {"messages": [user("When?")], "reasoning_effort": "low", "max_tokens": 99}
    try:
        (rooms / "say").write_text(json.dumps(tokenizer.encode("Hm.</think>Soon.").ids))
        message = chat(**asked).choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", "Soon.")
        (rooms / "say").write_text(json.dumps(tokenizer.encode('{"pier": 2}').ids))
        choices = chat(**asked, tools=TOOLS, tool_choice=NAMED, n=2).choices
    finally:
        (rooms / "say").unlink()
    arguments = [json.loads(each.message.tool_calls[0].function.arguments) for each in choices]
    assert arguments == [{"pier": 2}] * 2


def test_penalties_reach_decode(chat, rooms):
    options = {"presence_penalty": 0.5, "frequency_penalty": 1, "repetition_penalty": 1.5}
    chat(messages=[user("Hi")], max_tokens=3, extra_body=options | {"min_p": 0.25, "min_tokens": 2})
    seen = json.loads((rooms / "options-decode").read_text())
    assert seen.items() >= (options | {"min_p": 0.25, "min_new_tokens": 2}).items()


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
