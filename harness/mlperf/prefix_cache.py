"""Whether a server caches prefixes, and how to keep real prompts from finding an earlier run's."""

import asyncio
import math
import random
import secrets
from collections.abc import Iterator
from time import monotonic

from msgspec import structs

from harness.mlperf.api_key import without_key
from harness.mlperf.endpoint import Endpoint, ask
from harness.mlperf.stream import RequestFailed
from harness.workload.workload import Workload
from splitserve.errors import BadInput, RunFailed

_MOST_PROBE_TOKENS = 1024
_NUM_PROBES = 3


def with_runs_kept_apart(endpoint: Endpoint, workload: Workload) -> Endpoint:
    """Real prompts repeat in every run and pass. Made-up ones never do, and need nothing.

    They are salted even where no cache is found, since a balancer can hide one from the probe.
    A server may also take a salt and ignore it, so that is tried.
    """
    if workload.prompts is None:
        return endpoint
    num_tokens = min(int(workload.prompt_lens.max()), _MOST_PROBE_TOKENS)
    try:
        is_caching = endpoint.caches_prefixes or all(_repeats_are_cached(endpoint, num_tokens))
        endpoint = structs.replace(endpoint, caches_prefixes=is_caching)
        if _takes_salt(endpoint) and not (
            is_caching and any(_repeats_are_cached(endpoint, num_tokens, is_salted=True))
        ):
            return structs.replace(endpoint, keeps_runs_apart="salt")
    except RequestFailed as error:
        kind = BadInput if error.is_refusal else RunFailed
        raise kind(without_key(f"a prompt of {num_tokens} tokens failed: {error}")) from error
    return structs.replace(endpoint, keeps_runs_apart="tag" if is_caching else None)


def _takes_salt(endpoint: Endpoint) -> bool:
    try:
        asyncio.run(ask(endpoint, cache_salt=secrets.token_hex(8)))
    except RequestFailed:
        return False
    return True


def _repeats_are_cached(
    endpoint: Endpoint, num_tokens: int, *, is_salted: bool = False
) -> Iterator[bool]:
    """For each of a few new prompts: is its repeat said to be cached, or answered far sooner?"""

    def first_token_s(prompt: list[int] | str) -> float:
        sent_s, salt = monotonic(), secrets.token_hex(8) if is_salted else None
        answer = asyncio.run(ask(endpoint, prompt, cache_salt=salt))
        assert answer.first_token_s
        return -math.inf if answer.num_cached_tokens else answer.first_token_s - sent_s

    for _ in range(_NUM_PROBES):
        digits = random.choices(range(10), k=num_tokens)
        ids, text = [100 + digit for digit in digits], " ".join(map(str, digits[::2]))
        prompt = ids if endpoint.takes_ids else text
        new_s, repeated_s = first_token_s(prompt), first_token_s(prompt)
        yield repeated_s == -math.inf or new_s >= 2 * repeated_s + 0.005
