"""Random weights, which need no download and take as long as trained ones."""

import zlib

import torch

from splitserve.config.model_config import ModelConfig
from splitserve.engine.architecture import tensor_shapes
from splitserve.engine.model import Model

BLOCK_SIZE = 32
LLAMA_8B = ModelConfig(
    architectures=("LlamaForCausalLM",),
    num_hidden_layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    rope_theta=500000.0,
    rms_norm_eps=1e-5,
)
SMALL = ModelConfig(
    architectures=("LlamaForCausalLM",),
    num_hidden_layers=2,
    hidden_size=64,
    intermediate_size=128,
    num_attention_heads=2,
    num_key_value_heads=1,
    vocab_size=256,
)


def random_model(device: torch.device) -> Model:
    """The same in every process. Triton's interpreter has no bf16, so a CPU takes fp16."""
    config, dtype = (LLAMA_8B, torch.bfloat16) if device.type == "cuda" else (SMALL, torch.float16)
    shapes = dict(tensor_shapes(config, with_head=True))

    def read(name: str) -> torch.Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shapes[name], dtype=dtype, device=device)
        if "norm" in name:
            return tensor.uniform_(0.5, 1.5, generator=generator)
        return tensor.normal_(0, shapes[name][1] ** -0.5, generator=generator)

    return Model(config, read, is_tied=False, digest="random")


def random_tokens(model: Model, count: int, seed: int) -> list[int]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(model.config.vocab_size, (count,), generator=generator).tolist()


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def scattered_tables(lengths: list[int]) -> list[list[int]]:
    """A block table for each length. Together they hold the first blocks, in a random order."""
    counts = [blocks_for(length) for length in lengths]
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
    return [table.tolist() for table in order.split(counts)]
