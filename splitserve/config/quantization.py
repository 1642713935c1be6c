"""The precision that a checkpoint records, in any of the usual ways."""

import fnmatch
import re
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

import msgspec

from splitserve.config.model_config import (
    UnsupportedModel,
    config_file,
    language_model_keys,
    read_json_object,
)
from splitserve.config.spec import Weights
from splitserve.errors import BadInput

# By Model Optimizer's `quant_algo` or transformers' `quant_method`.
_SCHEMES: dict[str, Weights] = {
    "fp8": "fp8",
    "fbgemm_fp8": "fp8",
    "fp8_block_scales": "fp8",
    "fp8_pb_wo": "fp8",
    "fp8_per_channel_per_token": "fp8",
    "modelopt_fp8": "fp8",
    "w8a8_fp8": "fp8",
    "nvfp4": "nvfp4",
    "nvfp4_awq": "nvfp4",
    "modelopt_fp4": "nvfp4",
    "mxfp4": "mxfp4",
    "w4a16_mxfp4": "mxfp4",
    "w4a8_mxfp4_mxfp8": "mxfp4",
    "w8a8_int8": "int8",
    "w8a8_sq_per_channel": "int8",
    # compressed-tensors, as `_Group.name` spells its schemes.
    "w-float8 a-float8": "fp8",
    "w-float4 a-float4": "nvfp4",
    "w-int8 a-int8": "int8",
}
_MOST_PATTERN_CHARACTERS = 500_000
_NAMING_KEYS = {"quant_algo", "quant_method", "config_groups"}
_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


class Quantization(msgspec.Struct, frozen=True):
    weights: Weights = "bf16"
    # Modules that stay in 16 bits: dotted names, globs, or `re:` and a regular expression.
    unquantized: tuple[str, ...] = ()
    has_block_scales: bool = False  # fp8 with a scale for each block, which has its own kernels
    has_fp8_kv: bool = False

    def weights_of(self, module: str) -> Weights:
        """`module` is a path such as `model.layers.3.self_attn.q_proj`.

        A pattern matches whole parts of it, so `mlp.gate` is not `mlp.gate_proj`.
        """
        names, expression = _matchers(self.unquantized)
        parts = module.split(".")
        spans = [".".join(parts[i:j]) for i, j in combinations(range(len(parts) + 1), 2)]
        is_kept = not names.isdisjoint(spans) or any(map(expression.fullmatch, spans))
        return "bf16" if is_kept else self.weights


class _Values(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = None


class _Group(msgspec.Struct):
    weights: _Values = msgspec.field(default_factory=_Values)
    input_activations: _Values | None = None

    @property
    def name(self) -> str:
        weights, inputs = self.weights, self.input_activations
        if (weights.type, weights.num_bits, weights.group_size) == ("float", 4, 32):
            return "mxfp4"
        inputs_name = f"{inputs.type}{inputs.num_bits}" if inputs else "16"
        return f"w-{weights.type}{weights.num_bits} a-{inputs_name}"


class _Record(msgspec.Struct):
    """The keys of all the formats, since no two give one key different meanings."""

    quant_algo: str | None = None
    quant_method: str | None = None
    config_groups: dict[str, _Group] | None = None
    weight_block_size: list[int] | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Any = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None


def read_quantization(source: Path) -> Quantization:
    """`source` is a folder or a config file. Raises UnsupportedModel for a scheme that we lack."""
    path, table = _recorded(config_file(source))
    try:
        record = msgspec.convert(table, _Record)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path} is damaged: in its quantization, {error}") from error
    groups = list((record.config_groups or {}).values())
    name = record.quant_algo or " and ".join(sorted({group.name for group in groups}))
    name = (name or record.quant_method or "").lower()
    if name and name not in _SCHEMES:
        method = record.quant_method if (record.quant_method or name).lower() != name else None
        raise UnsupportedModel(
            f"{source} is quantized as {f'{method} ({name})' if method else name}, which cannot "
            "be planned: give a checkpoint in bf16, fp8, int8, nvfp4 or mxfp4"
        )
    lists = (record.exclude_modules, record.ignore, record.ignored_layers)
    unquantized = tuple(
        each for one in (*lists, record.modules_to_not_convert) for each in one or ()
    )
    try:
        _matchers(unquantized)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise BadInput(f"{source} names its unquantized modules wrongly: {error}") from error
    return Quantization(
        weights=_SCHEMES.get(name, "bf16"),
        unquantized=unquantized,
        has_block_scales=bool(record.weight_block_size)
        or name in ("fp8_block_scales", "fp8_pb_wo")
        or any(group.weights.strategy == "block" for group in groups),
        has_fp8_kv=bool(record.kv_cache_scheme) or record.kv_cache_quant_algo == "FP8",
    )


def _recorded(path: Path) -> tuple[Path, Any]:
    """Model Optimizer's file beside the config comes first, as it does for the engines."""
    beside = path.with_name(path.name.removesuffix("config.json") + "hf_quant_config.json")
    if beside.is_file():
        table = read_json_object(beside, "is damaged")
        return beside, table.get("quantization") or table
    return path, _recorded_in_config(path)


def _recorded_in_config(path: Path) -> Any:
    keys = language_model_keys(path) if path.exists() else {}
    if table := keys.get("quantization_config") or keys.get("compression_config"):
        has_name = not isinstance(table, dict) or not _NAMING_KEYS.isdisjoint(table)
        return table if has_name else {"quant_method": ", ".join(table)[:80]}
    if keys.get("quantization"):
        return {"quant_method": "mlx"}
    for name, method in _OLDER_FILES.items():
        if path.name == "config.json" and path.with_name(name).is_file():
            return {"quant_method": method}
    dtype = str(keys.get("dtype") or keys.get("torch_dtype"))
    return {"quant_method": "fp8"} if "float8" in dtype else {}


@cache
def _matchers(patterns: tuple[str, ...]) -> tuple[frozenset[str], re.Pattern[str]]:
    """The plain names, of which there may be thousands, and one expression for the rest."""
    expressions = (each for each in patterns if each.startswith("re:") or "*" in each)
    if sum(map(len, expressions)) > _MOST_PATTERN_CHARACTERS:
        raise ValueError(f"the patterns have more than {_MOST_PATTERN_CHARACTERS:,} characters")
    names, choices = set(), ["(?!)"]
    for pattern in patterns:
        name = pattern.replace("language_model.", "")
        if pattern.startswith("re:"):
            choices.append(pattern[3:])
        elif "*" in pattern:
            choices.append(fnmatch.translate(name))
        else:
            names.add(name)
    return frozenset(names), re.compile("|".join(f"(?:{choice})" for choice in choices))
