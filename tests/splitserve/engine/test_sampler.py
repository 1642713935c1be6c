import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.engine.load import load_runner
from splitserve.engine.runner import Chunk, Sampling
from splitserve.engine.sampler import sample

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = np.log(PROBABILITIES).astype(np.float32)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1, "top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 1, "top_k": 99}, PROBABILITIES),
        ({"temperature": 1, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0.15]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_come_with_the_right_frequencies(options, weights):
    tokens = [sample(LOGITS, Sampling(**options, seed=3), position) for position in range(3000)]
    frequencies = np.bincount(tokens, minlength=5) / len(tokens)
    np.testing.assert_allclose(frequencies, np.divide(weights, np.sum(weights)), atol=0.03)
    assert ((frequencies == 0) == np.equal(weights, 0)).all()


def test_seed_and_position_decide_the_token():
    flat = np.zeros(50_000, np.float32)
    cases = [(seed, position) for seed in (0, 1, -1, 2**64) for position in (0, 1, 2)]
    tokens = [sample(flat, Sampling(1, seed=seed), position) for seed, position in cases]
    again = [sample(flat, Sampling(1, seed=seed), position) for seed, position in cases[::-1]]
    assert tokens == again[::-1]
    assert len(set(tokens)) == len(cases)


def test_ties_go_to_the_lower_id():
    logits = np.array([0, 2, 2, 2], np.float32)
    assert {sample(logits, Sampling(1, top_k=2), position) for position in range(50)} == {1, 2}


@given(
    st.lists(st.floats(width=32), min_size=1, max_size=20),
    st.floats(0, 100),
    st.none() | st.integers(1, 30),
    st.floats(0, 1),
)
def test_any_logits_give_a_token(logits, temperature, top_k, top_p):
    token = sample(np.array(logits, np.float32), Sampling(temperature, top_k, top_p), 0)
    assert 0 <= token < len(logits)


def test_recomputation_samples_the_same_tokens(tiny_model):
    runner = load_runner(tiny_model, weights="bf16", num_blocks=4, block_size=16)
    sampling, tokens = Sampling(1.5, seed=7), [9]
    for position in range(20):
        tokens += runner.run([Chunk(tokens[-1:], position, [0, 1], sampling)])
    again = [runner.run([Chunk(tokens[:end], 0, [2, 3], sampling)])[0] for end in range(1, 21)]
    assert again == tokens[1:]
    assert len(set(tokens)) > 10
