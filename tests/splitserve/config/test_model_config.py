import contextlib
import random

import pytest

from harness.models import stated_context
from harness.plan.from_spec.machines import weights_gb
from splitserve.config.model_config import read_model_config
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from tests.harness.plan.costs.configs import LLAMA, written
from tests.harness.plan.costs.small_models import CONFIGS


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({"sliding_window": None}, [None] * 4),
        ({"model_type": "mistral"}, [64] * 4),
        ({"model_type": "qwen2"}, [None] * 4),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 3},
            [None] * 3 + [64],
        ),
        ({"model_type": "gemma2"}, [64, None] * 2),
        ({"sliding_window_pattern": "LLLG"}, [64] * 3 + [None]),
        ({"layer_types": ["full_attention", "sliding_attention"] * 2}, [None, 64] * 2),
    ],
)
def test_windows_follow_each_familys_rule(tmp_path, keys, windows):
    written(tmp_path, LLAMA | {"num_hidden_layers": 4, "sliding_window": 64} | keys)
    assert list(map(read_model_config(tmp_path).window, range(4))) == windows


def test_dense_layers_may_come_first_or_between(tmp_path):
    keys = {"num_experts": 8, "first_k_dense_replace": 2, "mlp_only_layers": [5]}
    written(tmp_path, LLAMA | keys | {"decoder_sparse_step": 2})
    assert list(filter(read_model_config(tmp_path).has_experts, range(8))) == [3, 7]


def read(folder, config):
    written(folder, config)
    return read_model_config(folder)


def test_keys_that_are_left_out_have_their_familys_defaults(tmp_path):
    terse = {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16}
    terse["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    config = read(tmp_path, {"model_type": "gemma3", "text_config": terse})
    assert (config.vocab_size, config.max_position_embeddings) == (262208, 131072)
    assert (config.hidden_size, config.head_size, config.tie_word_embeddings) == (3840, 256, True)
    assert read(tmp_path, LLAMA | {"model_type": "mistral"}).window(0) == 4096
    assert not read(tmp_path, LLAMA | {"model_type": "mistral", "sliding_window": None}).window(0)


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        ({"type": "yarn", "factor": 8, "original_max_position_embeddings": 4096}, 32768),
        ({"rope_type": "dynamic", "factor": 2.0}, 65536),
        ({"rope_type": "llama3", "factor": 8.0}, 32768),
        ({"rope_type": "linear", "factor": float("inf")}, 32768),
        ({"rope_type": "linear", "factor": None}, 32768),
    ],
)
def test_rope_scaling_stretches_the_context(tmp_path, rope, context):
    config = read(tmp_path, LLAMA | {"rope_scaling": rope})
    assert config.max_position_embeddings == stated_context(Spec(model=str(tmp_path))) == context
    assert config.is_context_stretched == (context > 32768)


@pytest.mark.parametrize("family", CONFIGS)
def test_a_damaged_key_is_refused_or_planned_but_never_a_crash(tmp_path, family):
    rng, config = random.Random(0), CONFIGS[family]
    for key in config:
        damage = rng.choice([None, 0, -1, 1, "x", [], [7], {}, 1.5, 10**30])
        with contextlib.suppress(BadInput):
            spec = Spec(model=written(tmp_path, config | {key: damage}), device="b200")
            assert weights_gb(spec) > 0
