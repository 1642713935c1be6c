"""The CPU kernels and the torch path against transformers in fp32."""

from itertools import product

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from splitserve.engine.checkpoint import open_checkpoint
from splitserve.engine.cpu import program
from splitserve.engine.cpu.runner import CpuRunner
from splitserve.engine.cpu.target import HAS_BF16_DOT
from splitserve.engine.gpu.runner import GpuRunner
from splitserve.engine.load import load_runner
from splitserve.engine.model import load_model
from splitserve.engine.runner import Chunk, Sampling
from splitserve.engine.torch_runner import TorchRunner
from splitserve.errors import BadInput
from tests.splitserve.engine.checkpoints import (
    BOS,
    GREEDY,
    logits_after,
    random_tokens,
    reference_logits,
)

ENDS = [1, 15, 16, 17, 33, 34, 35, 300, 301, 600]
BLOCKS = np.random.default_rng(0).permutation(128).tolist()
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def vector_runner(*arguments):
    return CpuRunner(*arguments, amx=False)


def torch_runner(checkpoint, num_blocks, block_size):
    model = load_model(checkpoint, torch.device("cpu"), torch.float32)
    return TorchRunner(model, num_blocks, block_size)


@pytest.mark.parametrize("block_size", [5, 16])
@pytest.mark.parametrize("make_runner", [CpuRunner, vector_runner, torch_runner])
def test_logits_match_transformers(any_model, make_runner, block_size):
    tokens = random_tokens(ENDS[-1])
    runner = make_runner(open_checkpoint(any_model), len(BLOCKS), block_size)
    expected = reference_logits(any_model, tokens)[np.array(ENDS) - 1]
    np.testing.assert_allclose(logits_after(runner, tokens, ENDS, BLOCKS), expected, atol=3e-4)


def test_runners_agree_on_a_mixed_batch(any_model):
    def two_steps(runner):
        lengths, tables = (3, 40, 17), (BLOCKS[:4], BLOCKS[4:8], BLOCKS[8:12])
        pairs = list(zip(lengths, tables, strict=True))
        runner.run([Chunk(random_tokens(n, n), 0, table, None) for n, table in pairs])
        decodes = [Chunk([7], n, table, Sampling(0.8, seed=n)) for n, table in pairs]
        step = [decodes[0], Chunk(random_tokens(20), 0, BLOCKS[12:14], GREEDY), *decodes[1:]]
        return np.asarray(runner.logits(step)), runner.run(step)

    checkpoint = open_checkpoint(any_model)
    logits, tokens = two_steps(CpuRunner(checkpoint, 128, 16))
    expected_logits, expected_tokens = two_steps(torch_runner(checkpoint, 128, 16))
    np.testing.assert_allclose(logits, expected_logits, atol=3e-4)
    assert tokens == expected_tokens


@pytest.mark.parametrize("fast", [False, True])
def test_every_family_is_the_same_whatever_the_chunks(any_model, fast):
    """Some chunks end at an edge of attention's own, and a window hides one of those whole."""
    runner = CpuRunner(open_checkpoint(any_model), 80, 7, int8=fast, bf16_kv=fast)
    tokens, ends = random_tokens(560), np.array([31, 60, 255, 256, 257, 266, 500, 513, 560])
    decoded = logits_after(runner, tokens, range(1, 561), list(range(80)))
    chunked = logits_after(runner, tokens, ends.tolist(), list(range(80))[::-1])
    assert chunked.tobytes() == decoded[ends - 1].tobytes()


@pytest.mark.skipif(not HAS_BF16_DOT, reason="needs a CPU with AVX-512 BF16")
def test_attention_in_bf16_adds_little_to_the_fast_modes_error(any_model, monkeypatch):
    def runner(fast):
        return CpuRunner(open_checkpoint(any_model), 128, 16, int8=fast, bf16_kv=fast, amx=False)

    runners = [runner(False), runner(True)]
    monkeypatch.setattr(program, "HAS_BF16_DOT", False)
    runners.append(runner(True))
    tokens, ends = random_tokens(600), list(range(10, 601, 10))
    exact, paired, widened = (logits_after(each, tokens, ends, BLOCKS) for each in runners)
    assert paired.tobytes() != widened.tobytes()
    assert runners[1].weights_digest != runners[2].weights_digest
    assert np.linalg.norm(paired - exact) < 1.1 * np.linalg.norm(widened - exact)


@pytest.mark.parametrize(("amx", "vnni"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("bf16_kv", [False, True])
def test_int8_is_close_but_is_not_the_same_model(any_model, bf16_kv, amx, vnni):
    tokens, checkpoint = [BOS, *random_tokens(ENDS[-1])], open_checkpoint(any_model)
    exact = CpuRunner(checkpoint, 128, 16)
    int8 = CpuRunner(checkpoint, 128, 16, int8=True, bf16_kv=bf16_kv, amx=amx, vnni=vnni)
    expected, found = (logits_after(runner, tokens, ENDS, BLOCKS) for runner in (exact, int8))
    assert 0 < np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
    assert exact.weights_digest != int8.weights_digest


def test_workers_that_round_otherwise_have_other_digests(any_model):
    runners = [
        CpuRunner(open_checkpoint(any_model), 128, 16, int8=True, amx=amx, vnni=vnni)
        for amx, vnni in product((False, True), repeat=2)
    ]
    logits = [logits_after(runner, [BOS, 7, 9], [3], BLOCKS).tobytes() for runner in runners]
    digests = [runner.weights_digest for runner in runners]
    assert len(set(logits)) == len(set(digests)) == len(set(zip(logits, digests, strict=True)))


def test_int8_stores_the_exact_kv_of_a_first_token_only_if_it_is_bos(any_model):
    def error(token):
        for runner in runners:
            runner.run([Chunk([token, 7], 0, [0, 1], None)])
        return np.abs(runners[0].pool[0] - runners[1].pool[0]).max()

    runners = [CpuRunner(open_checkpoint(any_model), 2, 1, int8=int8) for int8 in (False, True)]
    assert error(BOS) < 1e-4 < error(BOS + 1) < 0.5


def test_a_bf16_kv_holds_the_exact_one_rounded(any_model):
    tokens = random_tokens(ENDS[-1])
    exact, halved = (
        load_runner(any_model, weights="bf16", num_blocks=128, block_size=16, kv_dtype=kv_dtype)
        for kv_dtype in (None, "bf16")
    )
    expected, found = (logits_after(runner, tokens, ENDS, BLOCKS) for runner in (exact, halved))
    assert 0 < np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
    # The first layer's keys and values depend on no rounded one.
    assert (halved.pool[:, 0] == exact.pool[:, 0].astype(halved.pool.dtype)).all()
    assert (exact.kv.dtype, halved.kv.dtype) == ("float32", "bfloat16")


def test_smollm2_generates_what_transformers_would(smol_model):
    text = "A lighthouse keeper kept a diary for forty years. On the last page she wrote that"
    tokens = Tokenizer.from_file(str(smol_model / "tokenizer.json")).encode(text).ids
    num_prompt = len(tokens)
    runner = load_runner(smol_model, weights="bf16", num_blocks=128, block_size=16)
    start = 0
    for _ in range(32):
        fresh = runner.run([Chunk(tokens[start:], start, BLOCKS, GREEDY)])
        start, tokens = len(tokens), tokens + fresh
    expected = reference_logits(smol_model, tokens)
    assert tokens[num_prompt:] == expected[num_prompt - 1 : -1].argmax(1).tolist()

    decoded = runner.logits([Chunk(tokens[start:], start, BLOCKS, GREEDY)])
    np.testing.assert_allclose(decoded[0], expected[-1], atol=5e-4)
    recomputed = runner.logits([Chunk(tokens, 0, BLOCKS[::-1], GREEDY)])
    assert recomputed.tobytes() == decoded.tobytes()


@needs_cuda
def test_cuda_matches_transformers(any_model):
    tokens = random_tokens(ENDS[-1])
    served = load_runner(any_model, weights="bf16", num_blocks=128, block_size=16, cuda=True)
    assert (served.kv.cuda_index, served.kv.dtype) == (0, "bfloat16")
    in_fp32 = load_model(open_checkpoint(any_model), torch.device("cuda"), torch.float32)
    expected = reference_logits(any_model, tokens)[np.array(ENDS) - 1]
    for runner, tolerance in [(served, 0.15), (GpuRunner(in_fp32, 128, 16, 1), 1e-3)]:
        error = np.linalg.norm(logits_after(runner, tokens, ENDS, BLOCKS) - expected)
        assert error < tolerance * np.linalg.norm(expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_without_a_device_is_refused(tiny_model):
    with pytest.raises(BadInput, match="sees no CUDA device"):
        load_runner(tiny_model, weights="bf16", num_blocks=4, block_size=16, cuda=True)
