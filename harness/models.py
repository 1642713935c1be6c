"""Models by name: the MLPerf presets, hub ids and folders."""

import contextlib
import os
from pathlib import Path

import msgspec

from deploy.backends import backend_of
from splitserve.config.deployment import Bounds
from splitserve.config.engines import ENGINES
from splitserve.config.family_defaults import stretched
from splitserve.config.model_config import (
    ModelConfig,
    config_file,
    language_model_keys,
    read_model_config,
)
from splitserve.config.quantization import Quantization, read_quantization
from splitserve.config.spec import KvDtype, Spec, Weights
from splitserve.errors import BadInput
from splitserve.hub import locate

DEFAULT_BOUNDS = Bounds(ttft_ms=2000, tpot_ms=200)
DEFAULT_INTERACTIVE_BOUNDS = Bounds(ttft_ms=450, tpot_ms=40)

# Where families of models keep their context's length. vLLM takes the least, as we do.
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "seq_length",
    "max_seq_len",
    "max_sequence_length",
    "model_max_length",
)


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
    """The user's precision; else the checkpoint's; for a preset, its GPUs' narrowest."""
    if spec.weights:
        return spec.weights
    if not _takes_quantized(spec):
        return "bf16"
    if spec.model not in PRESETS:
        return _recorded_or_plain(spec).weights
    if "a100" in spec.kinds:
        return "bf16"
    return "fp8" if {"h100", "h200", "l40s"} & {*spec.kinds} else "nvfp4"


def kv_dtype_of(spec: Spec) -> KvDtype:
    """The user's precision of the KV cache; else fp8 beside fp8, mxfp8 or nvfp4 weights."""
    if spec.kv_dtype:
        return spec.kv_dtype
    if not _takes_quantized(spec):
        return "bf16"
    with contextlib.suppress(BadInput):
        config = config_of(spec)
        if config.has_compressed_attention:  # the engines have kernels for no other
            return "fp8"
        is_slow = {*spec.kinds} & {*ENGINES[spec.resolved_backend].slow_at_fp8_latents}
        if is_slow and config.has_latent_attention:
            return "bf16"
    is_narrow = weights_of(spec) in ("nvfp4", "fp8", "mxfp8") or _recorded_or_plain(spec).has_fp8_kv
    return "fp8" if is_narrow else "bf16"


def with_prefix_caching(spec: Spec, *, default: bool = True) -> Spec:
    """The spec with `prefix_caching` decided: by itself, by the user's engine keys, or `default`.

    It is on wherever a deployment is planned or served, if the engine has one for the model.
    Results store the decided spec, so one that they leave open is from before there was a cache,
    and is read with `default` off.
    """
    if spec.prefix_caching is not None:
        return spec
    backend = backend_of(spec)
    with contextlib.suppress(BadInput):
        default = default and not backend.facts.lacks("a prefix cache", config_of(spec).model_type)
    by_keys = backend.keys_cache_prefixes(spec)
    return msgspec.structs.replace(spec, prefix_caching=default if by_keys is None else by_keys)


def checkpoint_of(spec: Spec) -> str:
    preset = PRESETS.get(spec.model)
    return spec.checkpoint or (preset.hub_id if preset else spec.model)


def config_of(spec: Spec) -> ModelConfig:
    """The model's shape. A preset's needs no network."""
    if spec.model in PRESETS:
        return PRESETS[spec.model].config
    return read_model_config(_config_source(spec))


def stated_context(spec: Spec) -> int | None:
    """The context in the model's config, even if its layers are of a kind that we cannot read."""
    if spec.model in PRESETS:
        return config_of(spec).max_position_embeddings
    keys = language_model_keys(config_file(_config_source(spec)))
    values = (keys.get(key) for key in _CONTEXT_KEYS)
    stated = min((each for each in values if isinstance(each, int) and each > 1), default=None)
    return stated and stretched(stated, keys)


def recorded_quantization(spec: Spec) -> Quantization:
    """Raises UnsupportedModel for a scheme that we lack. A preset records none."""
    return Quantization() if spec.model in PRESETS else read_quantization(_config_source(spec))


def _recorded_or_plain(spec: Spec) -> Quantization:
    """A model that cannot be read can still be measured. The planner refuses it by itself."""
    try:
        return recorded_quantization(spec)
    except BadInput:
        return Quantization()


def _takes_quantized(spec: Spec) -> bool:
    return spec.device != "cpu" and not ENGINES[spec.resolved_backend].is_embedded


def _config_source(spec: Spec) -> Path:
    source = Path(checkpoint_of(spec)).expanduser()
    if os.path.isfile(source):
        return source
    # A config at hand saves asking the hub for the checkpoint's.
    at_hand = Path(spec.model).expanduser()
    if not os.path.exists(source) and os.path.isfile(config_file(at_hand)):
        return at_hand
    return locate(checkpoint_of(spec), with_weights=False)
