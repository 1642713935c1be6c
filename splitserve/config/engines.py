"""What each engine does, for the planner, the deployment and the router alike.

How an engine is started is in `deploy/backends/`, and how it is called in `router/handoff/`.
"""

from typing import Literal, get_args

import msgspec

from splitserve.config.deployment import EngineSettings, Scheduling
from splitserve.config.spec import BackendName, Device

Kernels = Literal["trtllm", "vllm", "sglang"]
Feature = Literal["a split", "a prefix cache", "multi-token prediction", "GPUs before Blackwell"]
ALL_KERNELS: tuple[Kernels, ...] = get_args(Kernels)
SGLANG_CACHED_STATES = 5  # its slots for each running request, while it has a prefix cache


class EngineFacts(msgspec.Struct, frozen=True, kw_only=True):
    kernels: Kernels  # whose kernel tables and fitted constants price a GPU
    is_embedded: bool = False  # our own, which serves only dense, unquantized checkpoints
    scheduling: Scheduling = Scheduling()

    # The prefill worker answers with the first token, and decode continues from it, so the router
    # may send it at once. Otherwise every token comes from decode.
    keeps_first_token: bool = True
    decode_can_prefill: bool = True  # a worker that takes hand-offs can compute a prompt itself
    decode_can_cache: bool = True  # and can have a prefix cache
    # The engine key for grammars, if they may deadlock with drafts. Then only a user may set it.
    risky_grammar_key: str | None = None

    # What it cannot do with a family of models, by the start of their `model_type`.
    unsupported: dict[str, tuple[Feature, ...]] = {}

    # Where its latent attention is several times slower from an fp8 cache than from bf16.
    slow_at_fp8_latents: tuple[Device, ...] = ()
    # GPU memory for each place in the batch and each token of max_seq_len. Two int32s for each
    # block of 32 are a block table; SGLang has them for each token, in req_to_token and kv_indices.
    # These were read in vLLM's and SGLang's source, and are assumed for TensorRT-LLM.
    table_bytes: float = 8 / 32
    # A long request can have the memory that its sliding windows do not need. SGLang divides its
    # pool between the kinds of layer beforehand, and our workers count whole blocks.
    pools_windows: bool = False

    # On a CPU, what it adds to the embedded engine's time: for each layer of a step, and for each
    # decoding request. vLLM 0.31's were read from its eager steps of SmolLM2-135M on one core.
    cpu_layer_ms: float = 0.0
    cpu_decode_ms: float = 0.0

    def lacks(self, feature: Feature, model_type: str) -> bool:
        families = self.unsupported.items()
        return any(model_type.startswith(name) and feature in each for name, each in families)

    def has_grammars(self, engine: EngineSettings) -> bool:
        key = self.risky_grammar_key
        return not (key and engine.num_drafts) or key in engine.extra


ENGINES: dict[BackendName, EngineFacts] = {
    "trtllm": EngineFacts(
        kernels="trtllm",
        scheduling=Scheduling(overlaps_steps=True),
        risky_grammar_key="guided_decoding_backend",  # see TensorRT-LLM's PRs 15855 and 19455
        # From the matrix in its docs/source/models/supported-models.md.
        unsupported={
            "deepseek_v4": ("GPUs before Blackwell",),
            "gemma4": ("a split", "a prefix cache"),
            "kimi_linear": ("GPUs before Blackwell", "multi-token prediction"),
            "minimax_m3": ("a prefix cache", "multi-token prediction"),
            "step3p": ("a prefix cache",),
        },
        pools_windows=True,
    ),
    "vllm": EngineFacts(
        kernels="vllm",
        scheduling=Scheduling(overlaps_steps=True, resamples_first_token=True),
        keeps_first_token=False,
        pools_windows=True,
        cpu_layer_ms=0.7,
        cpu_decode_ms=0.4,
    ),
    "sglang": EngineFacts(
        kernels="sglang",
        scheduling=Scheduling(overlaps_steps=True, prefill_first=True),
        keeps_first_token=False,
        decode_can_prefill=False,
        decode_can_cache=False,  # SGLang calls that experimental, and refuses it with drafts
        slow_at_fp8_latents=("h100", "h200"),
        table_bytes=8,
    ),
    "embedded": EngineFacts(kernels="trtllm", is_embedded=True, table_bytes=0),
    # It has TensorRT-LLM's costs, so it schedules as that does.
    "emulated": EngineFacts(kernels="trtllm", scheduling=Scheduling(overlaps_steps=True)),
}
