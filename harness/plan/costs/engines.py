"""What the planner knows of each backend's engine."""

from typing import Literal, get_args

import msgspec

from splitserve.config.spec import BackendName, Device

# Whose kernel tables and fitted constants price a GPU.
Kernels = Literal["trtllm", "vllm", "sglang"]
ALL_KERNELS: tuple[Kernels, ...] = get_args(Kernels)


class Engine(msgspec.Struct, frozen=True):
    kernels: Kernels
    is_embedded: bool = False  # our own, which serves only dense, unquantized checkpoints
    # Where its latent attention is several times slower from an fp8 cache than from bf16.
    slow_at_fp8_latents: tuple[Device, ...] = ()


ENGINES: dict[BackendName, Engine] = {
    "trtllm": Engine("trtllm"),
    "vllm": Engine("vllm"),
    "sglang": Engine("sglang", slow_at_fp8_latents=("h100", "h200")),
    "embedded": Engine("trtllm", is_embedded=True),
    "emulated": Engine("trtllm"),
}
