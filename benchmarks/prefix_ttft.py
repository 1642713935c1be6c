"""TTFT of the fifth turn of a 1,500-token chat, with the prefix cache and without.

Two deployments of SmolLM2 stand side by side, with default settings but for the cache. Several
chats, which share nothing, take four turns on the one that caches. Each fifth turn then goes to
both in turn, alone, and must get the same tokens. Prompts are token ids, so nothing is tokenized.

A prefill worker never sees an answer, so it computes the last one with the new message. That is
why there are two chats: in one the answers are short, and in the other they are most of the text.
"""

import asyncio
from statistics import median
from typing import NamedTuple

from benchmarks.table import Row, record
from splitserve.config.spec import DEFAULT_MODEL
from tests.serving.client import prompt_of
from tests.serving.cluster import cluster

NUM_CHATS, NUM_TURNS, NUM_PROMPT_TOKENS, NUM_COMPARED = 3, 5, 1500, 8
VOCAB_SIZE = 49152


class Chat(NamedTuple):
    name: str
    document: int  # tokens before the first message
    message: int
    answer: int


CHATS = (Chat("about a document", 1060, 40, 60), Chat("of long answers", 0, 100, 250))


async def last_prompt(served, chat, seed):
    tokens = prompt_of(chat.document + chat.message, (chat, seed), VOCAB_SIZE)
    for turn in range(1, NUM_TURNS):
        tokens += (await served.complete(tokens, chat.answer)).ids
        tokens += prompt_of(chat.message, (chat, seed, turn), VOCAB_SIZE)
    assert len(tokens) == NUM_PROMPT_TOKENS
    return tokens


def ttft_ms(answers):
    return median(1000 * (answer.times[0] - answer.began) for answer in answers)


async def compare(layout, chat, cached, uncached):
    prompts = await asyncio.gather(*(last_prompt(cached, chat, seed) for seed in range(NUM_CHATS)))
    ours, theirs, num_before = [], [], cached.total("prefill_tokens")
    for prompt in prompts:
        theirs.append(await uncached.complete(prompt, NUM_COMPARED))
        ours.append(await cached.complete(prompt, NUM_COMPARED))
    assert [each.ids for each in ours] == [each.ids for each in theirs]
    num_computed = (cached.total("prefill_tokens") - num_before) / NUM_CHATS
    return Row(
        f"{layout}, a chat {chat.name}: median TTFT of the fifth turn",
        f"{ttft_ms(ours):,.0f} ms, computing {num_computed:,.0f} tokens",
        f"caching off, {ttft_ms(theirs):,.0f} ms",
        "",
        f"{ttft_ms(theirs) / ttft_ms(ours):.1f}x, same tokens",
        "5x",
        "measured",
    )


async def main():
    rows = []
    for layout in ("2A", "1P+1D"):
        with (
            cluster(DEFAULT_MODEL, layout) as cached,
            cluster(DEFAULT_MODEL, layout, prefix_caching=False) as uncached,
        ):
            await asyncio.gather(*(uncached.complete(prompt_of(64, n), 2) for n in range(4)))
            rows += [await compare(layout, chat, cached, uncached) for chat in CHATS]
    record("prefix_ttft", rows)


if __name__ == "__main__":
    asyncio.run(main())
