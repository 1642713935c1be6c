import contextlib
import functools
import os
import shutil
import subprocess
import sys

import openai
import pytest

from router.http.prompt_format import PromptFormat
from splitserve.config.deployment import Network
from splitserve.parsers import JSON_PARSERS, NEEDS_VERSION_2
from splitserve.runtime.dynamo_settings import dynamo_environment
from tests.router.gated import gate_before


@pytest.fixture(scope="session")
def gated(tiny_model):
    return functools.partial(gate_before, PromptFormat(tiny_model))


@pytest.fixture(scope="session")
def clients(tiny_model, tmp_path_factory):
    """Of `scripted_server.py`, by parser."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("scripted") / "model")
    template = "{% if tools %}{% endif %}{% for m in messages %}{{ m['content'] }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    found = {}
    with contextlib.ExitStack() as stack:
        for parsers in ({NEEDS_VERSION_2}, {*JSON_PARSERS, "pythonic"}):
            command = [sys.executable, "-m", "tests.router.scripted_server", folder, *parsers]
            settings = dynamo_environment(Network(), tmp_path_factory.mktemp("discovery"))
            settings["DYN_LOG"] = "error,request_span=off"
            if NEEDS_VERSION_2 in parsers:
                settings["DYN_PARSER_VERSION"] = "2"
            server = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | settings)
            stack.enter_context(server)
            stack.callback(server.kill)
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            client = stack.enter_context(openai.OpenAI(base_url=url, api_key="-", max_retries=0))
            found |= dict.fromkeys(parsers, client)
        yield found
