"""A client of the OpenAI endpoint, and waiting."""

import http.client
import json
import time
from urllib.parse import urlsplit


class Refused(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status}: {body}")
        self.status = status


def _open(url, method, path, body=None, key=None):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    headers = {"Content-Type": "application/json", "Connection": "close"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    connection.request(method, path, body and json.dumps(body), headers)
    response = connection.getresponse()
    if response.status != 200:
        with response:
            raise Refused(response.status, response.read())
    return response


def models(url, key=None):
    """Empty until the endpoint serves."""
    try:
        with _open(url, "GET", "/v1/models", key=key) as response:
            return [model["id"] for model in json.load(response)["data"]]
    except (OSError, Refused):
        return []


def stream(url, model, prompt, max_tokens, key=None, **options):
    """Send the request now, and return an iterator of its token ids."""
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "nvext": {"extra_fields": ["completion_token_ids"]},
    }
    return _token_ids(_open(url, "POST", "/v1/completions", body | options, key))


def tokens(*arguments, **options):
    return list(stream(*arguments, **options))


def _token_ids(response):
    with response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if "error" in event:
                    raise Refused(200, event)
                yield from (event.get("nvext") or {}).get("completion_token_ids") or ()


def until(condition, timeout_s=90):
    """The first true answer."""
    deadline = time.monotonic() + timeout_s
    while not (answer := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return answer
