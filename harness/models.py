"""Models by name: the MLPerf presets, hub ids and folders."""

from pathlib import Path

import msgspec

from splitserve.config.deployment import Bounds
from splitserve.config.model_config import ModelConfig, read_model_config
from splitserve.config.spec import KvDtype, Spec, Weights
from splitserve.hub import locate

DEFAULT_BOUNDS = Bounds(ttft_ms=2000, tpot_ms=200)
DEFAULT_INTERACTIVE_BOUNDS = Bounds(ttft_ms=450, tpot_ms=40)
USUAL_ACCEPTANCE = 0.75


class Preset(msgspec.Struct, frozen=True, kw_only=True):
    """An MLPerf model. Both are gated on the hub, so their shapes are written out here."""

    hub_id: str
    config: ModelConfig
    workload: str
    max_output_tokens: int
    server: Bounds
    interactive: Bounds


PRESETS = {
    "llama2-70b": Preset(
        hub_id="meta-llama/Llama-2-70b-chat-hf",
        config=ModelConfig(
            architectures=("LlamaForCausalLM",),
            model_type="llama",
            num_hidden_layers=80,
            hidden_size=8192,
            intermediate_size=28672,
            num_attention_heads=64,
            num_key_value_heads=8,
            vocab_size=32000,
            max_position_embeddings=4096,
        ),
        workload="openorca",
        max_output_tokens=1024,
        server=DEFAULT_BOUNDS,
        interactive=DEFAULT_INTERACTIVE_BOUNDS,
    ),
    "llama3.1-8b": Preset(
        hub_id="meta-llama/Llama-3.1-8B-Instruct",
        config=ModelConfig(
            architectures=("LlamaForCausalLM",),
            model_type="llama",
            num_hidden_layers=32,
            hidden_size=4096,
            intermediate_size=14336,
            num_attention_heads=32,
            num_key_value_heads=8,
            vocab_size=128256,
            max_position_embeddings=131072,
        ),
        workload="cnndm",
        max_output_tokens=128,
        server=Bounds(ttft_ms=2000, tpot_ms=100),
        interactive=Bounds(ttft_ms=500, tpot_ms=30),
    ),
}


def bounds_of(spec: Spec) -> Bounds:
    """The user's bounds; else MLPerf's for a preset; else MLPerf's for llama2-70b."""
    preset = PRESETS.get(spec.model)
    if spec.scenario == "interactive":
        usual = preset.interactive if preset else DEFAULT_INTERACTIVE_BOUNDS
    else:
        usual = preset.server if preset else DEFAULT_BOUNDS
    return Bounds(spec.ttft_ms or usual.ttft_ms, spec.tpot_ms or usual.tpot_ms, spec.percentile)


def weights_of(spec: Spec) -> Weights:
    """The user's precision; else, for a preset, the narrowest that the GPU computes in."""
    if spec.weights:
        return spec.weights
    if spec.resolved_backend == "embedded" or spec.model not in PRESETS or spec.device == "cpu":
        return "bf16"
    if spec.device == "a100":
        return "bf16"
    return "fp8" if spec.device in ("h100", "h200", "l40s") else "nvfp4"


def kv_dtype_of(spec: Spec) -> KvDtype:
    """The user's precision of the KV cache; else fp8 beside fp8 or nvfp4 weights."""
    return spec.kv_dtype or ("fp8" if weights_of(spec) in ("nvfp4", "fp8") else "bf16")


def acceptance_of(spec: Spec) -> float:
    """The chance that each further draft is kept, or 0 without speculation."""
    return (spec.acceptance or USUAL_ACCEPTANCE) if spec.speculation else 0.0


def checkpoint_of(spec: Spec) -> str:
    preset = PRESETS.get(spec.model)
    return spec.checkpoint or (preset.hub_id if preset else spec.model)


def config_of(spec: Spec) -> ModelConfig:
    """The model's shape. A preset's needs no network."""
    if spec.model in PRESETS:
        return PRESETS[spec.model].config
    source = Path(checkpoint_of(spec)).expanduser()
    if source.name == "config.json" and source.is_file():
        return read_model_config(source.parent)
    return read_model_config(locate(checkpoint_of(spec), with_weights=False))
