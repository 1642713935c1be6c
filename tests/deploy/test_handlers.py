"""Our router against the real `dynamo.trtllm`, with only the engine beneath it replaced."""

import json
import os
import signal
from contextlib import closing
from http.client import HTTPConnection
from itertools import islice
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from deploy.launch import launched
from splitserve.config.deployment import Deadlines, Network
from tests.deploy.deployments import deployment_of
from tests.deploy.endpoint import stream, tokens, until
from tests.deploy.nvidia import install_nvidia_smi, needs_ai_dynamo, write_python
from tests.deploy.trtllm_python import answer_to

pytestmark = needs_ai_dynamo

MODEL = "llama2-70b"
PROMPT = list(range(10, 60))


@pytest.fixture(scope="module")
def kv_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kv")


@pytest.fixture(scope="module")
def running(tmp_path_factory, tiny_model, kv_folder):
    folder = tmp_path_factory.mktemp("handlers")
    with pytest.MonkeyPatch.context() as patch:
        install_nvidia_smi(folder, patch)
        patch.setenv("DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS", "0")
        patch.setenv("DYN_CANARY_WAIT_TIME", "1")
        patch.setenv("DYN_HEALTH_CHECK_REQUEST_TIMEOUT", "3")
        deployment = deployment_of(
            "1P+2D",
            engine={"extra": {"kv_folder": str(kv_folder)}},
            checkpoint=str(tiny_model),
            network=Network(port=0),
            deadlines=Deadlines(hung_s=3),
            worker_python=write_python(folder, "trtllm_python"),
        )
        with launched(deployment, folder) as running:
            yield running


@pytest.mark.parametrize("count", [1, 2, 20])
def test_no_token_is_lost_or_repeated_and_no_kv_is_left(running, kv_folder, count):
    before = running.status().router
    assert tokens(running.url, MODEL, PROMPT, count) == answer_to(PROMPT, count)
    after = running.status().router
    assert after.local_prefills - before.local_prefills == (count == 1)
    assert after.migrations == before.migrations
    assert not list(kv_folder.iterdir())


def test_options_reach_both_workers_and_logprobs_come_back_once(running, kv_folder):
    schema = {"type": "object"}
    options = {"presence_penalty": 0.5, "frequency_penalty": 1, "repetition_penalty": 1.5}
    options |= {"min_p": 0.25, "min_tokens": 4}
    asked = {"model": MODEL, "prompt": PROMPT, "max_tokens": 5, "logprobs": 1, "n": 2}
    with openai.OpenAI(base_url=f"{running.url}/v1", api_key="unused") as client:
        answer = client.completions.create(**asked, extra_body=options | {"guided_json": schema})
    expected = pytest.approx([-token / 1000 for token in answer_to(PROMPT, 5)])
    assert [choice.logprobs.token_logprobs for choice in answer.choices] == [expected] * 2
    for kind, least in (("context_only", 1), ("generation_only", 4)):
        seen = json.loads((kv_folder.parent / f"options-{kind}").read_text())
        assert {name: seen[name] for name in options} == options | {"min_tokens": least}
        assert seen["guided_decoding"]["json"] == schema


def test_a_request_cancelled_in_prefill_still_has_its_kv_taken(running, kv_folder):
    with closing(HTTPConnection(urlsplit(running.url).netloc)) as client:
        body = json.dumps({"model": MODEL, "prompt": PROMPT, "max_tokens": 1000})
        client.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        until(lambda: list(kv_folder.iterdir()), 10)
    until(lambda: not list(kv_folder.iterdir()) and not running.status().router.in_flight, 10)


def test_every_socket_is_on_loopback(running):
    workers = [psutil.Process(worker.pid) for worker in running.status().workers]
    sockets = [each for worker in workers for each in worker.net_connections()]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_streams_move_off_a_decode_worker_that_ends(running, how):
    until(lambda: running.status().ready and running.status().router.decode_workers >= 2)
    before = running.status()
    streams = [stream(running.url, MODEL, PROMPT, 80) for _ in range(2)]  # one on each worker
    firsts = [list(islice(each, 3)) for each in streams]
    os.kill(before.workers[1].pid, how)
    for first, rest in zip(firsts, streams, strict=True):
        assert first + list(rest) == answer_to(PROMPT, 80)
    assert running.status().router.migrations > before.router.migrations
    until(lambda: running.status().workers[1].restarts > before.workers[1].restarts)


def test_a_worker_whose_engine_hangs_is_restarted(running, kv_folder):
    until(lambda: running.status().ready)
    (kv_folder.parent / f"hang-{running.status().workers[0].pid}").touch()
    until(lambda: running.status().workers[0].state == "stalled", 30)
    until(lambda: running.status().workers[0].restarts, 30)
