"""A checkpoint whose tensors are those that its config implies."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from splitserve.config.model_config import ModelConfig, UnsupportedModel, read_model_config
from splitserve.engine.architecture import (
    EMBEDDING,
    HEAD,
    check_architecture,
    in_layer,
    tensor_shapes,
    windows,
)
from splitserve.engine.rope import inverse_frequencies
from splitserve.engine.tensor_files import ITEM_BYTES, StoredTensor, find_tensors
from splitserve.errors import BadInput


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    tensors: dict[str, StoredTensor]
    inverse_frequencies: list[float]

    @property
    def head(self) -> StoredTensor:
        return self.tensors.get(HEAD, self.tensors[EMBEDDING])

    def layer(self, index: int, part: str, kind: str = "weight") -> StoredTensor:
        return self.tensors[in_layer(index, part, kind)]

    def digest(self, arithmetic: str) -> str:
        """Covers all that decides the KV: weights, shape, and how the runner computes."""
        config = self.config
        settings = [arithmetic, config.rms_norm_eps, self.inverse_frequencies, windows(config)]
        digest = hashlib.sha256(msgspec.json.encode(settings))
        for name, tensor in sorted(self.tensors.items()):
            digest.update(msgspec.json.encode([name, tensor.dtype, tensor.shape]))
            digest.update(tensor.read().view("uint8").data)
        return digest.hexdigest()[:32]


def open_checkpoint(folder: Path) -> Checkpoint:
    """Reads only the config and the files' headers."""
    config = read_model_config(folder)
    check_architecture(config)
    # Old checkpoints store RoPE's frequencies, which follow from the config.
    found = {k: v for k, v in find_tensors(folder).items() if not k.endswith(".inv_freq")}
    with_head = HEAD in found or not config.tie_word_embeddings
    tensors = {}
    for name, shape in tensor_shapes(config, with_head=with_head):
        tensor = found.pop(name, None)
        if tensor is None:
            raise BadInput(f"the checkpoint in {folder} lacks the tensor {name}")
        if tensor.dtype not in ITEM_BYTES:
            raise UnsupportedModel(
                f"{name} in {tensor.path} is {tensor.dtype}; "
                "the embedded engine reads BF16, F16 and F32"
            )
        if tensor.shape != shape:
            raise BadInput(
                f"{name} in {tensor.path} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        tensors[name] = tensor
    if found:
        raise UnsupportedModel(
            f"the checkpoint in {folder} has the tensor {min(found)}, "
            f"which is no part of the {config.architecture} that its config.json describes"
        )
    return Checkpoint(config, tensors, inverse_frequencies(config))
