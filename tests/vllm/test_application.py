"""Tools, schemas, choices and log-probabilities on 1P+1D of real vLLM workers."""

import pytest

from tests.deploy.served import MODEL
from tests.serving import agents, application


@pytest.fixture
def client(split):
    yield split.client
    split.assert_nothing_is_held()
    router = split.status().router
    assert (router.migrations, router.local_prefills) == (0, 0)


def test_fifty_of_fifty_answers_fit_their_schema(client):
    application.check_fifty_answers_fit_a_schema(client, MODEL)


def test_three_choices(client):
    application.check_three_choices(client, MODEL)


def test_logprobs_agree_with_transformers(client, smol_model):
    assert application.check_logprobs(client, MODEL, smol_model) < 0.001


def test_penalties_and_the_least_length(client):
    application.check_penalties_and_least_length(client, MODEL)


def test_a_bad_schema_is_a_400_that_names_the_cause(client):
    application.check_bad_schemas(client, MODEL)


@pytest.mark.parametrize("name", application.TOOL_CONVERSATIONS)
def test_a_two_turn_tool_conversation(client, name):
    application.check_tool_conversation(client, MODEL, **application.TOOL_CONVERSATIONS[name])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", agents.AGENTS)
def test_an_agent_holds_a_two_turn_tool_conversation(client, api, stream):
    agents.check_tool_conversation(client, MODEL, api, stream)
