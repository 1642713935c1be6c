"""The engine loop over the emulated runner, whose every token depends on all the KV before it."""

import asyncio

from splitserve.config.deployment import EngineSettings, WorkerGroup
from splitserve.config.layout import parse_layout
from splitserve.engine.emulated import EmulatedRunner
from splitserve.engine.loop import Engine
from splitserve.engine.sequence import Sequence
from splitserve.engine.stepper import EmulatedStepper
from splitserve.policy.step_costs import StepCosts

INSTANT = StepCosts(
    token_counts=(1, 1000),
    dense_ms=(0, 0),
    pair_ms=0,
    context_token_ms=0,
    request_ms=0,
    transfer_base_ms=0,
    transfer_token_ms=0,
)


async def serve(layout, **settings):
    """The chunks that each of six requests is sent, and the steps that it took."""
    limits = EngineSettings(
        max_batch_size=8,
        max_num_tokens=64,
        max_seq_len=64,
        block_size=4,
        num_blocks=200,
        **settings,
    )
    stepper = EmulatedStepper(EmulatedRunner(200, 4, 1000), INSTANT)
    engine = Engine(stepper, WorkerGroup(pool=parse_layout(layout).decode, engine=limits))
    chunks = [[] for _ in range(6)]
    streams = [
        engine.add(Sequence([index] * 5, 41), lambda got, to=sent: to.append(got.token_ids))
        for index, sent in enumerate(chunks)
    ]
    running = asyncio.create_task(engine.run())
    await asyncio.wait_for(asyncio.gather(*(stream.finished.wait() for stream in streams)), 10)
    running.cancel()
    assert engine.allocator.num_free == engine.allocator.num_blocks
    assert engine.generated_tokens == 6 * 41
    return chunks, engine.scheduler.num_steps


def joined(chunks):
    return [[token for chunk in sent for token in chunk] for sent in chunks]


async def test_ranks_and_drafts_change_the_steps_and_not_the_tokens():
    plain, plain_steps = await serve("1A")
    drafted, drafted_steps = await serve("1Adep4", num_drafts=2, acceptance=0.5)
    assert joined(drafted) == joined(plain)
    assert (plain_steps, drafted_steps) == (41, 24)


async def test_a_chunk_is_sent_when_drafts_pass_the_stream_interval():
    chunks, _ = await serve("1A", num_drafts=3, acceptance=0.9, stream_interval=10)
    assert [len(sent) for sent in chunks] == [5, 5, 5, 5, 5, 5]
    assert max(len(chunk) for sent in chunks for chunk in sent) < 10 + 4
