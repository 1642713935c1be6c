"""The shape of an EAGLE-3 draft model."""

import math
from functools import cache
from pathlib import Path

from harness.plan.costs.support import check_architecture
from splitserve.config.model_config import ModelConfig, read_model_config
from splitserve.errors import SplitserveError
from splitserve.hub import HUB_ID, locate


@cache
def draft_folder(name: str) -> Path | None:
    """None for a hub id that cannot be fetched here. It may still be where the model is served."""
    path = Path(name).expanduser()
    try:
        return path if path.is_file() else locate(name, with_weights=False)
    except SplitserveError:
        if HUB_ID.fullmatch(name):
            return None
        raise


def draft_config(name: str | None, target: ModelConfig) -> ModelConfig:
    """The named model's; else the usual one, a Llama layer as wide as the target's."""
    if name and (folder := draft_folder(name)):
        config = read_model_config(folder)
        check_architecture(name, config)
        return config
    is_grouped = not (target.has_latent_attention or target.has_compressed_attention)
    num_heads = target.num_attention_heads
    return ModelConfig(
        num_hidden_layers=1,
        hidden_size=target.hidden_size,
        intermediate_size=3 * target.hidden_size,
        num_attention_heads=num_heads,
        num_key_value_heads=target.num_kv_heads if is_grouped else math.gcd(num_heads, 8),
        head_dim=128,
        vocab_size=target.vocab_size,
        draft_vocab_size=min(32000, target.vocab_size),
    )
