"""Tools, schemas, choices and log-probabilities on 1P+1D, with a real model."""

import openai
import pytest

from splitserve.config.spec import DEFAULT_MODEL
from tests.serving import agents, application
from tests.serving.cluster import cluster


@pytest.fixture(scope="module")
def client(smol_model):
    with (
        cluster(DEFAULT_MODEL, "1P+1D", prefix_caching=True) as served,
        openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client,
    ):
        yield client
        assert served.total("transfers_done") and not served.status().router.local_prefills


def test_fifty_of_fifty_answers_fit_their_schema(client):
    application.check_fifty_answers_fit_a_schema(client, DEFAULT_MODEL)


def test_three_choices(client):
    application.check_three_choices(client, DEFAULT_MODEL)


def test_logprobs_agree_with_transformers(client, smol_model):
    error = application.check_logprobs(client, DEFAULT_MODEL, smol_model)
    print(f"largest difference: {error:.6f}")
    assert error < 0.001


def test_penalties_and_the_least_length(client):
    application.check_penalties_and_least_length(client, DEFAULT_MODEL)


@pytest.mark.parametrize("name", application.TOOL_CONVERSATIONS)
def test_a_two_turn_tool_conversation(client, name):
    application.check_tool_conversation(
        client, DEFAULT_MODEL, **application.TOOL_CONVERSATIONS[name]
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", agents.AGENTS)
def test_an_agent_holds_a_two_turn_tool_conversation(client, api, stream):
    agents.check_tool_conversation(client, DEFAULT_MODEL, api, stream)


def test_a_strict_call_that_is_cut_anywhere_is_no_call(client):
    application.check_cut_calls(client, DEFAULT_MODEL)


def test_each_tools_references_are_its_own(client):
    application.check_references(client, DEFAULT_MODEL)
