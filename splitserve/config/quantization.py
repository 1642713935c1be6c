"""The precision that a checkpoint records, in any of the usual ways."""

import fnmatch
import re
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import msgspec

from splitserve.config.model_config import (
    UnsupportedModel,
    config_file,
    language_model_keys,
)
from splitserve.config.quantization_records import (
    Record,
    checked_record,
    recorded_beside,
    recorded_in_config,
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
# By Model Optimizer's `quant_algo`, transformers' `quant_method`, or a compressed-tensors scheme.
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


def read_quantization(source: Path) -> Quantization:
    """`source` is a folder or a config file. Raises UnsupportedModel for a scheme that we lack."""
    path = config_file(source)
    keys = language_model_keys(path) if path.exists() else {}
    in_config = recorded_in_config(path, keys)
    record = checked_record(*(recorded_beside(path) or (path, in_config)))
    others, kept, parts, kinds = BF16, record.unquantized, [], []
    for (name, block), modules in record.schemes().items():
        precision = _precision(source, record, name, block)
        kinds.append("nvfp4" if _SCHEMES[name] == _WIDENED_NVFP4 else precision.weights)
        if "Linear" in modules:
            others = precision
        else:
            parts.append((precision, tuple(modules)))
    if record.quantized_layers and checked_record(path, in_config).weight_block_size:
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


def _precision(source: Path, record: Record, name: str, block: int | None) -> Precision:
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
