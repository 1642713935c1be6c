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
    # GPU memory for each place in the batch and each token of max_seq_len. Two int32s for each
    # block of 32 are a block table; SGLang has them for each token, in req_to_token and kv_indices.
    table_bytes: float = 8 / 32
    # A long request can have the memory that its sliding windows do not need. SGLang divides its
    # pool between the kinds of layer beforehand, and our workers count whole blocks.
    pools_windows: bool = False
    # On a CPU, what it adds to the embedded engine's time: for each layer of a step, and for each
    # decoding request. vLLM 0.31's were read from its eager steps of SmolLM2-135M on one core.
    cpu_layer_ms: float = 0.0
    cpu_decode_ms: float = 0.0
    # With a prefill pool, each worker's NIXL agent has a thread that polls without a pause.
    polls_for_transfers: bool = False


ENGINES: dict[BackendName, Engine] = {
    "trtllm": Engine("trtllm", pools_windows=True),
    "vllm": Engine(
        "vllm", pools_windows=True, cpu_layer_ms=0.7, cpu_decode_ms=0.4, polls_for_transfers=True
    ),
    "sglang": Engine("sglang", slow_at_fp8_latents=("h100", "h200"), table_bytes=8),
    "embedded": Engine("trtllm", is_embedded=True, table_bytes=0),
    "emulated": Engine("trtllm"),
}
