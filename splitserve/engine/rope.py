"""The frequencies of rotary position embeddings, plain or with Llama 3's scaling."""

import math
from typing import Annotated

import msgspec

from splitserve.config.model_config import ModelConfig, UnsupportedModel
from splitserve.errors import BadInput

_Positive = Annotated[float, msgspec.Meta(ge=1e-6, le=1e30)]


class _Plain(msgspec.Struct):
    rope_theta: _Positive
    partial_rotary_factor: float = 1.0


class _Llama3(msgspec.Struct):
    factor: _Positive
    low_freq_factor: _Positive
    high_freq_factor: _Positive
    original_max_position_embeddings: _Positive

    def scale(self, frequency: float) -> float:
        """Slow the pairs that turn rarely in the original context; keep those that turn often."""
        turns = self.original_max_position_embeddings * frequency / (2 * math.pi)
        if turns >= self.high_freq_factor:
            return frequency
        if turns <= self.low_freq_factor:
            return frequency / self.factor
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return frequency * (kept + (1 - kept) / self.factor)


def inverse_frequencies(config: ModelConfig) -> list[float]:
    """Radians a position, for each pair of a head's values.

    transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5, `rope_parameters`.
    """
    parameters = {
        "rope_theta": config.rope_theta,
        "original_max_position_embeddings": config.max_position_embeddings,
        **(config.rope_parameters or {}),
        **(config.rope_scaling or {}),
    }
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise UnsupportedModel(
            f"the embedded engine does not support RoPE scaling of type {kind}, only llama3"
        )
    try:
        plain = msgspec.convert(parameters, _Plain)
        scaling = msgspec.convert(parameters, _Llama3) if kind == "llama3" else None
    except msgspec.ValidationError as error:
        raise BadInput(f"the RoPE settings in config.json are wrong: {error}") from error
    if plain.partial_rotary_factor != 1:
        raise UnsupportedModel("the embedded engine does not support partial_rotary_factor")
    size = config.head_size
    frequencies = [math.pow(plain.rope_theta, -pair / size) for pair in range(0, size, 2)]
    return [scaling.scale(frequency) for frequency in frequencies] if scaling else frequencies
