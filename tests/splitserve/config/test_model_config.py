import pytest

from splitserve.config.model_config import read_model_config
from tests.harness.plan.costs.configs import LLAMA, written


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
