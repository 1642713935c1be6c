"""The router's index of cached prefixes, and what happens when it is wrong."""

import asyncio
import random

import pytest

from router.workers.cached_blocks import SENT_PERIOD_S, CachedBlocks
from splitserve.engine.block_hashes import block_hashes
from splitserve.errors import Unavailable
from splitserve.runtime.messages import CacheChanges
from tests.router.fake_workers import FakeDeployment
from tests.router.test_request_flow import decode

PROMPT = list(range(1000, 3000))


def test_a_match_is_the_longest_prefix_that_is_reported_or_was_just_sent():
    rng = random.Random(0)
    for _ in range(200):
        hashes = block_hashes([rng.randrange(99) for _ in range(rng.randrange(80))], 4)
        stored, kept, sent = (rng.randint(0, len(hashes)) for _ in range(3))
        cached = CachedBlocks()
        cached.apply(CacheChanges(stored=b"".join(hashes[:stored])))
        cached.apply(CacheChanges(removed=b"".join(hashes[kept:])))
        cached.note_sent(hashes[:sent])
        cached.age(0)
        cached.age(SENT_PERIOD_S / 2)
        assert cached.match(hashes) == max(min(stored, kept), sent)
        cached.age(SENT_PERIOD_S)
        assert cached.match(hashes) == min(stored, kept)


def test_each_tier_is_followed_apart():
    cached, hashes = CachedBlocks(), block_hashes(PROMPT, 100)
    for on_host in (False, True):
        cached.apply(CacheChanges(on_host=on_host, stored=b"".join(hashes)))
    cached.apply(CacheChanges(removed=b"".join(hashes[3:])))
    cached.apply(CacheChanges(on_host=True, removed=b"".join(hashes[15:])))
    assert (cached.match(hashes), cached.match_on_host(hashes)) == (3, 15)


def caching(num_workers):
    workers, engine = [decode] * num_workers, {"prefix_caching": True}
    return FakeDeployment("vllm", f"{num_workers}A", [], workers, engine=engine)


async def test_a_prompt_follows_one_that_was_just_sent_before_any_worker_has_told():
    served = caching(4)
    for _ in range(3):
        await served.ask(2, token_ids=PROMPT)
    assert sorted(len(worker.requests) for worker in served.decodes) == [0, 0, 0, 3]


class Index:
    def __init__(self, answer):
        self.answer = answer

    async def match(self, token_ids, salt):
        if isinstance(self.answer, Exception):
            raise self.answer
        return await asyncio.Future() if self.answer is None else self.answer


async def test_a_worker_that_is_wrongly_believed_to_have_a_prompt_is_sent_all_of_it():
    served = caching(4)
    believed = served.decodes[2]
    served.state.prefixes._indexes["backend"] = Index({id(believed): (10, 10)})
    assert await served.ask(3, token_ids=PROMPT) == [2010, 2011, 2012]
    assert [request["token_ids"] for request in believed.requests] == [PROMPT]


@pytest.mark.parametrize("answer", [None, Unavailable("it broke"), {7: (10, 10)}], ids=str)
async def test_an_index_that_hangs_fails_or_names_a_dead_worker_fails_no_request(answer):
    served = caching(2)
    served.state.prefixes._indexes["backend"] = Index(answer)
    assert await served.ask(3, token_ids=PROMPT) == [2010, 2011, 2012]
