"""The forms in which quantizing tools record their work, read into one."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec

from splitserve.config.model_config import read_json_object
from splitserve.errors import BadInput

_BLOCK = 128  # what compressed-tensors means by a block
_NAMING_KEYS = {"quant_algo", "quant_method", "config_groups"}
_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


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


class Record(msgspec.Struct):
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
                block = _BLOCK if group.weights.strategy == "block" else None
                found[group.name, block or group.weights.group_size] += group.targets
        elif name := (self.quant_algo or self.quant_method or "").lower():
            name += (
                f" of {self.bits} bits" if self.bits not in (None, 4) and "8" not in name else ""
            )
            block = self.weight_block_size[-1] if self.weight_block_size else self.group_size
            found[name, block].append("Linear")
        return found


def checked_record(path: Path, table: Any) -> Record:
    try:
        return msgspec.convert(table, Record)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path} is damaged: in its quantization, {error}") from error


def recorded_beside(path: Path) -> tuple[Path, Any] | None:
    """Model Optimizer's file beside the config comes first, as it does for the engines."""
    beside = path.with_name(path.name.removesuffix("config.json") + "hf_quant_config.json")
    if not beside.is_file():
        return None
    table = read_json_object(beside, "is damaged")
    return beside, table.get("quantization") or table


def recorded_in_config(path: Path, keys: dict[str, Any]) -> Any:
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
