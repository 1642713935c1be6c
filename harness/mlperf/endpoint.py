"""Finding out how an OpenAI-compatible endpoint wants to be asked."""

import asyncio
import http.client
import os
from collections.abc import Sequence
from time import monotonic
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from harness.mlperf.stream import Answer, RequestFailed, Target, complete, error_text
from splitserve.errors import BadInput, RunFailed

KEY_VARIABLES = ("SPLITSERVE_API_KEY", "OPENAI_API_KEY")
_LIST_TIMEOUT_S = 20
_PROBE_TIMEOUT_S = 120
# Each server has its own way to ask for token ids, and some refuse the others' fields.
_WAYS_TO_GET_IDS: tuple[dict[str, Any], ...] = (
    {"nvext": {"extra_fields": ["completion_token_ids"]}},  # Dynamo
    {"return_token_ids": True},  # vLLM
    {"detokenize": False},  # trtllm-serve
)


class Model(msgspec.Struct, frozen=True):
    id: str
    owned_by: str | None = None


class Listing(msgspec.Struct, frozen=True):
    target: Target
    models: list[Model]


class Endpoint(msgspec.Struct, frozen=True, kw_only=True):
    target: Target
    model: str
    extra_fields: dict[str, Any] = {}
    takes_ids: bool = True
    gives_ids: bool = False

    def body(self, prompt: list[int] | str, max_tokens: int, ignore_eos: bool) -> bytes:
        return msgspec.json.encode(
            {
                "model": self.model,
                "prompt": prompt,
                "max_tokens": max_tokens,
                "temperature": 0,
                "stream": True,
                "stream_options": {"include_usage": True},
                **({"ignore_eos": True} if ignore_eos else {}),
                **self.extra_fields,
            }
        )


def api_key() -> str:
    for name in KEY_VARIABLES:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise BadInput(f"{name} must be printable ASCII")
            return key
    return ""


def without_key(message: str) -> str:
    """Servers quote a key that they refuse, and our messages are stored."""
    key = api_key()
    return message.replace(key, "<key>") if len(key) >= 8 else message


def list_models(url: str) -> Listing:
    """Reach the endpoint. The URL may end in `/v1`, or in a completions route, or in neither."""
    host, port, base, tls = _parse_url(url)
    kind = http.client.HTTPSConnection if tls else http.client.HTTPConnection
    connection = kind(host, port, timeout=_LIST_TIMEOUT_S)
    key = api_key()
    try:
        connection.request(
            "GET", f"{base}/models", headers={"Authorization": f"Bearer {key}"} if key else {}
        )
        address = connection.sock.getpeername()[0]
        response = connection.getresponse()
        body = response.read(2**22)
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "strerror", None) or error_text(str(error).encode())
        raise RunFailed(f"cannot reach {url}: {reason}") from error
    finally:
        connection.close()
    if response.status in (401, 403):
        problem = "refuses the API key" if key else "wants an API key"
        raise BadInput(f"{url} {problem}: set {' or '.join(KEY_VARIABLES)}")
    try:
        models = msgspec.json.decode(body, type=_Models).data if response.status == 200 else []
    except msgspec.DecodeError:
        models = []  # the route is optional; the first completion will show what the server is
    path = f"{base}/completions"
    return Listing(Target(host=host, address=address, port=port, path=path, tls=tls), models)


def served_name(listing: Listing, candidates: Sequence[str]) -> str:
    """The first candidate that is listed; else the only model listed."""
    names = [model.id for model in listing.models]
    for candidate in candidates:
        if candidate in names or not names:
            return candidate
    if len(names) > 1:
        raise BadInput(f"the endpoint serves {', '.join(names[:20])}: choose with --served-model")
    return names[0]


def negotiate(listing: Listing, model: str, *, as_text: bool = False) -> Endpoint:
    """Try short requests until one is answered with token ids, or failing that with text."""
    is_llama_server = any(each.owned_by == "llamacpp" for each in listing.models)
    always = {"cache_prompt": False} if is_llama_server else {}  # MLPerf forbids reusing KV
    refusal = None
    for takes_ids in (False,) if as_text else (True, False):
        for way in (*(() if as_text else _WAYS_TO_GET_IDS), {}):
            endpoint = Endpoint(
                target=listing.target, model=model, extra_fields=always | way, takes_ids=takes_ids
            )
            try:
                answer = asyncio.run(_ask(endpoint))
            except RequestFailed as error:
                if not error.is_refusal:
                    raise RunFailed(without_key(f"a first request failed: {error}")) from error
                refusal = error
                continue
            if answer.num_ids or not way:
                return msgspec.structs.replace(endpoint, gives_ids=bool(answer.num_ids))
    raise BadInput(without_key(f"{listing.target.path} refuses model {model!r}: {refusal}"))


def warm_up(endpoint: Endpoint, num_requests: int) -> None:
    """Have workers make their connections and fill their caches before anything is timed."""

    async def ask_all() -> None:
        await asyncio.gather(*(_ask(endpoint) for _ in range(num_requests)))

    try:
        asyncio.run(ask_all())
    except RequestFailed as error:
        raise RunFailed(without_key(f"a warm-up request failed: {error}")) from error


async def _ask(endpoint: Endpoint) -> Answer:
    prompt = [100, 101, 102] if endpoint.takes_ids else "One, two,"
    answer = Answer(monotonic(), keeps_content=False)
    head, body = endpoint.target.head(api_key()), endpoint.body(prompt, 2, ignore_eos=False)
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT_S):
            await complete(endpoint.target, head, body, answer, lambda: None, linger_s=0)
    except TimeoutError as error:
        raise RequestFailed(f"no answer in {_PROBE_TIMEOUT_S} s") from error
    return answer


class _Models(msgspec.Struct):
    data: list[Model]


def _parse_url(url: str) -> tuple[str, int, str, bool]:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError as error:
        raise BadInput(f"cannot read the URL: {error}") from error
    if parts.username or parts.password:
        raise BadInput(f"leave credentials out of the URL, and set {KEY_VARIABLES[0]}")
    is_name = host.isprintable() and host and " " not in host
    if parts.scheme not in ("http", "https") or not is_name or parts.query:
        raise BadInput(f"cannot read URL {url!r}: write it like http://127.0.0.1:8000")
    base = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    base = quote(base if "/v1" in base else f"{base}/v1", safe="/%:@")
    tls = parts.scheme == "https"
    return host, port or (443 if tls else 80), base, tls
