"""Penalties, grammars and log-probabilities, alone and through each runner."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from splitserve.engine.checkpoint import open_checkpoint
from splitserve.engine.gpu.runner import GpuRunner
from splitserve.engine.grammar import GrammarCompiler
from splitserve.engine.load import load_runner
from splitserve.engine.logits import LogitsOptions, SequenceLogits
from splitserve.engine.model import load_model
from splitserve.engine.runner import Chunk, Sampling
from splitserve.engine.torch_runner import TorchRunner
from tests.tiny_model import VOCAB_SIZE

EOS = frozenset([2])
TOKENS = st.lists(st.integers(0, 7), min_size=1, max_size=12)
PENALTY = st.floats(-2, 2)


@given(TOKENS, TOKENS, PENALTY, PENALTY, st.floats(0.1, 2), st.data())
def test_penalties_follow_their_definition_wherever_the_answer_was_begun(
    prompt, answer, presence, frequency, repetition, data
):
    logits = np.linspace(-3, 4, 8, dtype=np.float32)
    expected = logits.copy()
    for token in {*prompt, *answer}:
        expected[token] *= 1 / repetition if logits[token] > 0 else repetition
    for token, count in Counter(answer).items():
        expected[token] -= presence + frequency * count
    options = LogitsOptions(
        presence_penalty=presence, frequency_penalty=frequency, repetition_penalty=repetition
    )
    num_answered = data.draw(st.integers(0, len(answer)))
    tokens = prompt + answer[:num_answered]
    processor = SequenceLogits(options, tokens, num_answered, EOS, None)
    for token in answer[num_answered:]:
        processor.process(logits, len(tokens))
        tokens.append(token)
    np.testing.assert_allclose(processor.process(logits, len(tokens)), expected, atol=1e-4)


def test_a_least_length_alone_costs_nothing_once_it_is_reached():
    tokens = [5]
    alone = SequenceLogits(LogitsOptions(min_tokens=1), tokens, 0, EOS, None)
    more = SequenceLogits(LogitsOptions(min_tokens=1, num_top_logprobs=0), tokens, 0, EOS, None)
    assert not alone.is_spent
    tokens.append(6)
    assert alone.is_spent and not more.is_spent


async def test_the_end_of_a_grammar_wins_over_the_least_length(tiny_model):
    grammar = await GrammarCompiler(tiny_model, VOCAB_SIZE).compile({"choice": ["a"]}, EOS)
    tokens, logits = [5], np.zeros(VOCAB_SIZE, np.float32)
    processor = SequenceLogits(LogitsOptions(min_tokens=9), tokens, 0, EOS, grammar)
    for _ in range(2):
        [token] = np.flatnonzero(np.isfinite(processor.process(logits, len(tokens)))).tolist()
        tokens.append(token)
    assert tokens[1] != 2 == tokens[2]


async def test_every_runner_gives_the_same_tokens_and_logprobs(tiny_model):
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    model = load_model(open_checkpoint(tiny_model), device, torch.float32)
    compiler = GrammarCompiler(tiny_model, VOCAB_SIZE)
    options = LogitsOptions(frequency_penalty=2, num_top_logprobs=2)

    async def generate(runner):
        """Beside a plain sequence, which must not notice."""
        tokens, plain = [7, 8], [7, 8]
        grammar = await compiler.compile({"regex": "[a-c]+"}, EOS)
        processor = SequenceLogits(options, tokens, 0, EOS, grammar)
        for start, end in ((0, 2), (2, 3)):
            chunks = [
                Chunk(plain[start:end], start, [0], Sampling()),
                Chunk(tokens[start:end], start, [1], Sampling(processor=processor)),
            ]
            for each, token in zip((plain, tokens), runner.run(chunks), strict=True):
                each.append(token)
        return plain, tokens, [each.sampled for each in processor.logprobs.values()]

    plain, tokens, logprobs = await generate(TorchRunner(model, 2, 16))
    assert plain != tokens and len(logprobs) == 2
    cpu = load_runner(tiny_model, weights="bf16", num_blocks=2, block_size=16)
    for runner in (cpu, GpuRunner(model, 2, 16, max_batch_size=2)):
        assert await generate(runner) == (plain, tokens, pytest.approx(logprobs, abs=1e-3))
