"""How an OpenAI-compatible endpoint wants to be asked, which short requests find out."""

import asyncio
from collections.abc import Iterator
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import structs

from harness.mlperf.answer import Answer
from harness.mlperf.api_key import api_key, without_key
from harness.mlperf.listing import ROUTE_PATHS, Listing
from harness.mlperf.stream import RequestFailed, Target, complete
from splitserve.errors import BadInput, RunFailed

if TYPE_CHECKING:
    from harness.workload.tokenizer import Tokenizer

_PROBE_TIMEOUT_S = 120
_PROBE_IDS = [100, 101, 102]
_NO_SUCH_ROUTE = (404, 405)
# Each server has its own way to ask for token ids, and some refuse the others' fields.
_WAYS_TO_GET_IDS: tuple[dict[str, Any], ...] = (
    {"nvext": {"extra_fields": ["completion_token_ids"]}},  # Dynamo
    {"return_token_ids": True},  # vLLM, SGLang
    {"detokenize": False},  # trtllm-serve
)


class Endpoint(msgspec.Struct, frozen=True, kw_only=True):
    target: Target
    model: str
    extra_fields: dict[str, Any] = {}
    takes_ids: bool = True
    gives_ids: bool = False
    # What `usage.prompt_tokens` counts: the ids as they were sent, or the server's own tokens.
    prompt_count: Literal["ids", "own"] | None = None
    limit_field: str = "max_tokens"
    # As MLPerf's reference does, ask that the first token not end the answer.
    takes_min_tokens: bool = False
    # Without ids, a special token is seen only if its text is sent.
    shows_special_tokens: bool = False
    caches_prefixes: bool = False
    # What each pass of real prompts has of its own: a `cache_salt`, or a few first tokens.
    keeps_runs_apart: Literal["salt", "tag"] | None = None

    @property
    def is_chat(self) -> bool:
        return self.target.path.endswith(ROUTE_PATHS["chat"])

    def prompt_of(self, ids: list[int], tokenizer: "Tokenizer | None") -> list[int] | str:
        """There is a tokenizer unless it takes ids. The chat route adds special tokens itself."""
        return tokenizer.decode(ids, skip_special_tokens=self.is_chat) if tokenizer else ids

    def body(
        self,
        prompt: list[int] | str,
        max_tokens: int,
        ignore_eos: bool,
        *,
        cache_salt: str | None = None,
    ) -> bytes:
        fields: dict[str, Any] = {"model": self.model}
        if self.is_chat:
            fields["messages"] = [{"role": "user", "content": prompt}]
        else:
            fields["prompt"] = prompt
        fields |= {self.limit_field: max_tokens, "temperature": 0, "stream": True}
        fields["stream_options"] = {"include_usage": True}
        if ignore_eos:
            fields["ignore_eos"] = True
        elif self.takes_min_tokens:
            fields["min_tokens"] = 1
        if self.shows_special_tokens:
            fields["skip_special_tokens"] = False
        if cache_salt:
            fields["cache_salt"] = cache_salt
        return msgspec.json.encode(fields | self.extra_fields)

    def prompt_offset(self, body: bytes) -> int:
        """Where a body's prompt begins, inside its bracket or quote."""
        key = b'"content":' if self.is_chat else b'"prompt":'
        return body.index(key) + len(key) + 1


def negotiate(listing: Listing, model: str, *, as_text: bool = False) -> Endpoint:
    """Find a route and a form of request that is answered: with token ids, or else with text."""
    is_llama_server = any(each.owned_by == "llamacpp" for each in listing.models)
    always = {"cache_prompt": False} if is_llama_server else {}  # MLPerf forbids reusing KV
    refusals: list[tuple[Target, RequestFailed]] = []
    for target in listing.targets:
        for form in _forms(Endpoint(target=target, model=model, extra_fields=always), as_text):
            try:
                answer = asyncio.run(ask(form))
            except RequestFailed as error:
                if not error.is_refusal:
                    raise RunFailed(without_key(f"a first request failed: {error}")) from error
                refusal = error
                if error.status in _NO_SUCH_ROUTE:
                    break
                continue
            if answer.num_ids or form.extra_fields == always:
                return _with_options(_as_answered(form, answer))
        refusals.append((target, refusal))
    # A route that exists has more to say than one that does not.
    target, refusal = min(refusals, key=lambda each: each[1].status in _NO_SUCH_ROUTE)
    raise BadInput(without_key(f"{target.path} refuses model {model!r}: {refusal}"))


def _forms(plain: Endpoint, as_text: bool) -> Iterator[Endpoint]:
    for takes_ids in (False,) if as_text or plain.is_chat else (True, False):
        for way in (*(() if as_text else _WAYS_TO_GET_IDS), {}):
            yield structs.replace(plain, extra_fields=plain.extra_fields | way, takes_ids=takes_ids)
    if plain.is_chat:
        yield structs.replace(plain, takes_ids=False, limit_field="max_completion_tokens")


def _as_answered(form: Endpoint, answer: Answer) -> Endpoint:
    counted = answer.num_prompt_tokens
    counts_ids = form.takes_ids and counted - len(_PROBE_IDS) in (0, 1)  # it may add a BOS token
    prompt_count = "ids" if counts_ids else "own" if counted else None
    return structs.replace(form, gives_ids=bool(answer.num_ids), prompt_count=prompt_count)


def _with_options(endpoint: Endpoint) -> Endpoint:
    """Turn on each field beyond OpenAI's that the server does not refuse."""
    for option in ("takes_min_tokens", *(() if endpoint.gives_ids else ("shows_special_tokens",))):
        with_it = structs.replace(endpoint, **{option: True})
        try:
            asyncio.run(ask(with_it))
        except RequestFailed:
            continue
        endpoint = with_it
    return endpoint


def warm_up(endpoint: Endpoint, num_requests: int, *, max_tokens: int = 2) -> None:
    """Send short requests at once, so that connections are made before anything is timed."""

    async def ask_one() -> None:
        try:
            await ask(endpoint, max_tokens=max_tokens)
        except RequestFailed as error:
            if error.status != 429:  # the server is up, and admits only so many at once
                raise

    async def ask_all() -> None:
        await asyncio.gather(*(ask_one() for _ in range(num_requests)))

    try:
        asyncio.run(ask_all())
    except RequestFailed as error:
        raise RunFailed(without_key(f"a warm-up request failed: {error}")) from error


async def ask(
    endpoint: Endpoint,
    prompt: list[int] | str | None = None,
    max_tokens: int = 2,
    cache_salt: str | None = None,
    timeout_s: float = _PROBE_TIMEOUT_S,
) -> Answer:
    prompt = prompt or (_PROBE_IDS if endpoint.takes_ids else "One, two,")
    answer = Answer(monotonic(), max_tokens)
    head = endpoint.target.head(api_key())
    body = endpoint.body(prompt, max_tokens, ignore_eos=False, cache_salt=cache_salt)
    try:
        async with asyncio.timeout(timeout_s):
            await complete(endpoint.target, head, body, answer, lambda: None, linger_s=0)
    except TimeoutError as error:
        raise RequestFailed(f"no answer in {timeout_s:g} s") from error
    return answer
