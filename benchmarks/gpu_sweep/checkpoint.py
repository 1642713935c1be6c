"""A checkpoint of random weights, which the workers load as they would a trained one."""

import math
import shutil
from functools import cache
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np

from splitserve.byte_tokenizer import EOS_TOKEN_ID, write_byte_tokenizer
from splitserve.config.model_config import ModelConfig
from splitserve.engine.architecture import tensor_shapes
from splitserve.errors import BadInput
from splitserve.files import write_json

# Drawing 8 billion values would take minutes, so this many repeat. It is prime, so rows differ.
_NUM_DRAWN = 4_194_301
_SHAPE_KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
)


def write_random_checkpoint(folder: Path, config: ModelConfig) -> None:
    """In bf16, with a byte tokenizer. Zeros would draw less power, and so run faster."""
    shapes = dict(tensor_shapes(config, with_head=True))
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, end)}
    folder.mkdir(parents=True)
    if (free := shutil.disk_usage(folder).free) < end:
        raise BadInput(
            f"the weights need {end / 1e9:.1f} GB in {folder}, which has {free / 1e9:.1f}: "
            "choose another place with TMPDIR"
        )
    keys = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    sizes = {key: getattr(config, key) for key in _SHAPE_KEYS}
    tokens = {"bos_token_id": 1, "eos_token_id": EOS_TOKEN_ID}
    write_json(folder / "config.json", keys | sizes | tokens)
    write_byte_tokenizer(folder, config.vocab_size)

    # safetensors' own writer would hold every tensor in memory.
    header, generator = msgspec.json.encode(entries), np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for shape in shapes.values():
            values, left = memoryview(_values(shape[1:])), 2 * math.prod(shape)
            start = 2 * int(generator.integers(_NUM_DRAWN))
            while left:
                left, start = left - file.write(values[start : start + left]), 0


@cache
def _values(row_shape: tuple[int, ...]) -> bytes:
    """A matrix keeps its input's variance. A norm's weights, which have no rows, are ones."""
    if not row_shape:
        return np.ones(_NUM_DRAWN, ml_dtypes.bfloat16).tobytes()
    drawn = np.random.default_rng(0).normal(0, row_shape[0] ** -0.5, _NUM_DRAWN)
    return drawn.astype(ml_dtypes.bfloat16).tobytes()
