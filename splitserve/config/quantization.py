"""The precision that a checkpoint records, in any of the usual ways."""

import fnmatch
import re
from collections import defaultdict
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from splitserve.config.model_config import (
    UnsupportedModel,
    config_file,
    language_model_keys,
    read_json_object,
)
from splitserve.config.spec import Weights
from splitserve.errors import BadInput

WEIGHT_BYTES: dict[Weights, float] = {
    "mxfp4": 0.53125,
    "nvfp4": 0.5625,
    "int4": 0.5,  # and a 16-bit scale for each group
    "fp8": 1.0,
    "mxfp8": 1.03125,
    "int8": 1.0,
    "bf16": 2.0,
}
USUAL_BLOCK = 128
_MOST_PATTERN_CHARACTERS = 500_000
_NAMING_KEYS = {"quant_algo", "quant_method", "config_groups"}
_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


class Precision(NamedTuple):
    """Of one matrix."""

    weights: Weights = "bf16"
    block: int = 0  # the weights along a row that share a scale, for int4 and block-scaled fp8

    @property
    def is_block_fp8(self) -> bool:
        """It has its own kernels, and cannot be sliced within a block."""
        return self.weights == "fp8" and self.block > 0

    @property
    def bytes_each(self) -> float:
        scale_bytes = 2 / self.block if self.weights == "int4" and self.block else 0
        return WEIGHT_BYTES[self.weights] + scale_bytes


BF16, BLOCK_FP8 = Precision(), Precision("fp8", USUAL_BLOCK)
# nvfp4 beside 16-bit inputs has the size and the kernels of int4 in groups of 32.
_WIDENED_NVFP4 = Precision("int4", 32)
# By Model Optimizer's `quant_algo`, transformers' `quant_method`, or `_Group.name`.
_NAMES: dict[Precision, tuple[str, ...]] = {
    Precision("fp8"): (
        *("fp8", "fbgemm_fp8", "fp8_per_channel_per_token", "modelopt_fp8", "w8a8_fp8"),
        "w-float8 a-float8",
    ),
    BLOCK_FP8: ("fp8_block_scales", "fp8_pb_wo"),
    Precision("mxfp8"): ("mxfp8", "modelopt_mxfp8"),
    Precision("nvfp4"): ("nvfp4", "nvfp4_awq", "modelopt_fp4", "w-float4 a-float4"),
    _WIDENED_NVFP4: ("w4a16_nvfp4", "w-float4 a-16"),
    Precision("mxfp4"): ("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_mxfp8"),
    Precision("int4", USUAL_BLOCK): (
        *("awq", "awq_marlin", "gptq", "gptq_marlin", "auto-round", "w4a16_awq", "w-int4 a-16"),
    ),
    Precision("int8"): ("w8a8_int8", "w8a8_sq_per_channel", "w-int8 a-int8"),
}
_SCHEMES = {name: precision for precision, names in _NAMES.items() for name in names}

# A precision, and its modules: dotted names, globs, or `re:` and a regular expression.
Part = tuple[Precision, tuple[str, ...]]


class Quantization(msgspec.Struct, frozen=True):
    weights: Weights = "bf16"  # what the checkpoint goes by, which is its narrowest precision
    others: Precision = BF16  # of the modules that no part names
    parts: tuple[Part, ...] = ()
    has_fp8_kv: bool = False

    @property
    def precisions(self) -> list[Precision]:
        return [self.others, *(precision for precision, _ in self.parts)]

    def precision_of(self, module: str, others: Precision | None = None) -> Precision:
        """That of the first part to name `module`, such as `model.layers.3.self_attn.q_proj`.

        A pattern matches whole parts of the path, so `mlp.gate` is not `mlp.gate_proj`.
        """
        words = module.split(".")
        spans = [".".join(words[i:j]) for i, j in combinations(range(len(words) + 1), 2)]
        for precision, patterns in self.parts:
            names, expression = _matchers(patterns)
            if not names.isdisjoint(spans) or any(map(expression.fullmatch, spans)):
                return precision
        return others or self.others


class _Values(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = None


class _Group(msgspec.Struct):
    """One of compressed-tensors' schemes."""

    weights: _Values = msgspec.field(default_factory=_Values)
    input_activations: _Values | None = None
    targets: tuple[str, ...] = ("Linear",)

    @property
    def name(self) -> str:
        weights, inputs = self.weights, self.input_activations
        if (weights.type, weights.group_size) == ("float", 32):
            return f"mxfp{weights.num_bits}"
        inputs_name = f"{inputs.type}{inputs.num_bits}" if inputs else "16"
        return f"w-{weights.type}{weights.num_bits} a-{inputs_name}"


class _Listed(msgspec.Struct):
    quant_algo: str
    group_size: int | None = None


class _Record(msgspec.Struct):
    """The keys of all the formats, since no two give one key different meanings."""

    quant_algo: str | None = None
    quant_method: str | None = None
    config_groups: dict[str, _Group] | None = None
    quantized_layers: dict[str, _Listed] | None = None
    bits: int | None = None
    group_size: int | None = None
    weight_block_size: list[int] | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Any = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    dynamic: Any = None  # GPTQ's, where a key of `-:` and an expression leaves modules out

    @property
    def unquantized(self) -> tuple[str, ...]:
        lists = (
            self.exclude_modules,
            self.ignore,
            self.ignored_layers,
            self.modules_to_not_convert,
        )
        rules = self.dynamic if isinstance(self.dynamic, dict) else ()
        skipped = (f"re:{rule[2:]}" for rule in rules if rule.startswith("-:"))
        return (*(each for one in lists for each in one or ()), *skipped)

    def schemes(self) -> dict[tuple[str, int | None], list[str]]:
        """The modules of each name and size of block. "Linear" stands for all the others."""
        found: dict[tuple[str, int | None], list[str]] = defaultdict(list)
        if self.quantized_layers and self.quant_algo == "MIXED_PRECISION":
            for module, listed in self.quantized_layers.items():
                found[listed.quant_algo.lower(), listed.group_size].append(module)
        elif self.config_groups and not self.quant_algo:
            for group in self.config_groups.values():
                block = USUAL_BLOCK if group.weights.strategy == "block" else None
                found[group.name, block or group.weights.group_size] += group.targets
        elif name := (self.quant_algo or self.quant_method or "").lower():
            name += (
                f" of {self.bits} bits" if self.bits not in (None, 4) and "8" not in name else ""
            )
            block = self.weight_block_size[-1] if self.weight_block_size else self.group_size
            found[name, block].append("Linear")
        return found


def read_quantization(source: Path) -> Quantization:
    """`source` is a folder or a config file. Raises UnsupportedModel for a scheme that we lack."""
    path = config_file(source)
    keys = language_model_keys(path) if path.exists() else {}
    in_config = _recorded_in_config(path, keys)
    record = _record(*(_recorded_beside(path) or (path, in_config)))
    others, kept, parts, kinds = BF16, record.unquantized, [], []
    for (name, block), modules in record.schemes().items():
        precision = _precision(source, record, name, block)
        kinds.append("nvfp4" if _SCHEMES[name] == _WIDENED_NVFP4 else precision.weights)
        if "Linear" in modules:
            others = precision
        else:
            parts.append((precision, tuple(modules)))
    if record.quantized_layers and _record(path, in_config).weight_block_size:
        others, kept = BLOCK_FP8, ()  # it was made from an fp8 checkpoint, whose rest it keeps
    if keys.get("expert_dtype") == "fp4" and others == BLOCK_FP8:
        kinds += [] if parts else ["mxfp4"]
        parts.append((Precision("mxfp4"), ("experts",)))
    parts = [(BF16, kept)] * bool(kept) + parts
    try:
        for _, patterns in parts:
            _matchers(patterns)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise BadInput(f"{source} names its unquantized modules wrongly: {error}") from error
    return Quantization(
        weights=min(kinds, key=WEIGHT_BYTES.__getitem__, default="bf16"),
        others=others,
        parts=tuple(parts),
        has_fp8_kv=bool(record.kv_cache_scheme) or record.kv_cache_quant_algo == "FP8",
    )


def _record(path: Path, table: Any) -> _Record:
    try:
        return msgspec.convert(table, _Record)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path} is damaged: in its quantization, {error}") from error


def _precision(source: Path, record: _Record, name: str, block: int | None) -> Precision:
    if name not in _SCHEMES:
        method = record.quant_method
        label = f"{method} ({name})" if method and not name.startswith(method.lower()) else name
        raise UnsupportedModel(
            f"{source} is quantized as {label}, which cannot be planned: give a checkpoint in "
            f"one of {', '.join(reversed(WEIGHT_BYTES))}"
        )
    usual = _SCHEMES[name]
    if block is None or usual == _WIDENED_NVFP4 or usual.weights not in ("int4", "fp8"):
        return usual
    return Precision(usual.weights, max(block, 0))  # -1 is one scale for a whole row


def _recorded_beside(path: Path) -> tuple[Path, Any] | None:
    """Model Optimizer's file beside the config comes first, as it does for the engines."""
    beside = path.with_name(path.name.removesuffix("config.json") + "hf_quant_config.json")
    if not beside.is_file():
        return None
    table = read_json_object(beside, "is damaged")
    return beside, table.get("quantization") or table


def _recorded_in_config(path: Path, keys: dict[str, Any]) -> Any:
    if table := keys.get("quantization_config") or keys.get("compression_config"):
        has_name = not isinstance(table, dict) or not _NAMING_KEYS.isdisjoint(table)
        return table if has_name else {"quant_method": ", ".join(table)[:80]}
    if keys.get("quantization"):
        return {"quant_method": "mlx"}
    for name, method in _OLDER_FILES.items():
        if path.name == "config.json" and path.with_name(name).is_file():
            older = read_json_object(path.with_name(name), "is damaged")
            sizes = {"bits": older.get("w_bit"), "group_size": older.get("q_group_size")}
            return {"quant_method": method} | sizes | older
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
