"""The one reader of aiconfigurator-core's files."""

import importlib.util
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.plan.costs.steady import Floats
from splitserve.config.engines import ALL_KERNELS, Kernels
from splitserve.config.model_config import ModelConfig, read_model_config

Table = dict[str, NDArray[Any]]

# The first that a GPU has is used. The others are for older GPUs and newer layers.
_VERSIONS: dict[Kernels, tuple[str, ...]] = {
    "trtllm": ("1.3.0rc20", "1.3.0rc23", "1.0.0"),
    "vllm": ("0.24.0", "0.22.0", "0.14.0", "0.1.dev19262"),
    "sglang": ("0.5.14", "0.5.16", "0.5.10"),
}
_FOLDERS = {
    "gemm": "gemm",
    "moe": "moe",
    "context_attention": "attention",
    "generation_attention": "attention",
    "context_mla": "mla",
    "generation_mla": "mla",
    "custom_allreduce": "comm",
    "gdn": "linear_attention",
    "kda": "kda",
    "mhc_module": "mhc",
    "msa_context_module": "msa",
    "msa_generation_module": "msa",
    **{
        f"{kind}_{phase}_module": "sparse_attention"
        for kind in ("dsa", "dsv4_csa", "dsv4_hca")
        for phase in ("context", "generation")
    },
}
# Text columns that only the tables of whole modules and of recurrences are chosen by.
_MODULE_TEXT = ("op_name", "model", "gemm_type", "kernel_source")


class Source(NamedTuple):
    system: str  # the GPU's name in the tables
    kernels: Kernels

    def and_others(self) -> list["Source"]:
        """This engine first. The engines share many kernels, so the others can fill its gaps."""
        others = (Source(self.system, each) for each in ALL_KERNELS if each != self.kernels)
        return [self, *others]


def measured(source: Source, kernel: str, **wanted: str) -> Table:
    """The rows with these values, from the first engine that has any."""
    for each in source.and_others():
        if table := rows_of(each, kernel, **wanted):
            return table
    raise AssertionError(f"{source.system} has no {kernel} table for {wanted}")


@cache
def rows_of(source: Source, kernel: str, **wanted: str) -> Table:
    """The numeric columns of the rows whose text columns are as `wanted`. Empty if none are."""
    table, words = _read(source, kernel)
    if not table or any(value not in words[name] for name, value in wanted.items()):
        return {}
    chosen = table["latency"] > 0
    for name, value in wanted.items():
        chosen &= table[name] == words[name].index(value)
    return where(table, chosen) if chosen.any() else {}


def words_of(source: Source, kernel: str, column: str) -> list[str]:
    """The values that a text column takes, in the order of the indices that its rows hold."""
    return _read(source, kernel)[1].get(column, [])


@cache
def measured_config(model: str) -> ModelConfig:
    """The shape of a model that a table names."""
    return read_model_config(_root() / "model_configs" / f"{model.replace('/', '--')}_config.json")


def where(table: Table, chosen: NDArray[np.bool_]) -> Table:
    return {name: column[chosen] for name, column in table.items()}


def fit_terms(terms: Floats, times: Floats, whole: Floats) -> list[float]:
    """The factor on each column, none negative, for the least error relative to `whole`."""
    terms = terms / whole[:, None]
    scales = np.maximum(terms.max(axis=0), 1e-30)
    terms /= scales
    while True:
        solution = np.linalg.lstsq(terms, times / whole)[0] / scales * terms.any(axis=0)
        if solution.min() > -1e-15:
            return [max(0.0, float(value)) for value in solution]
        terms[:, solution.argmin()] = 0


def curve(table: Table, size: str, wanted: Floats) -> Floats:
    """The best time at each size, interpolated. Past the largest, time is proportional to size."""
    sizes, rows = np.unique(table[size], return_inverse=True)
    times = np.full(len(sizes), np.inf)
    np.minimum.at(times, rows, table["latency"])
    return np.asarray(np.interp(wanted, sizes, times) * np.maximum(1, wanted / sizes[-1]))


@cache
def _read(source: Source, kernel: str) -> tuple[Table, dict[str, list[str]]]:
    """A text column holds indices into its list of words."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    root = _root() / "systems" / "data" / source.system / _FOLDERS[kernel]
    name = f"{kernel}_perf.parquet"
    paths = (root / source.kernels / version / name for version in _VERSIONS[source.kernels])
    path = next(filter(Path.exists, paths), None)
    if path is None:
        return {}, {}
    names = pq.read_schema(path).names
    text = [name for name in names if _is_text(kernel, name)]
    columns = pq.ParquetFile(path, read_dictionary=text).read(use_threads=False)
    table, words = {}, {}
    for field, column in zip(columns.schema, columns.combine_chunks().columns, strict=True):
        values = column.chunk(0)
        if pa.types.is_dictionary(field.type):
            words[field.name], values = values.dictionary.to_pylist(), values.indices
        elif not pa.types.is_integer(field.type) and not pa.types.is_floating(field.type):
            continue
        if not values.null_count:  # `to_numpy` would load pandas too
            table[field.name] = np.from_dlpack(values).astype(np.float64)
    return table, words


def _root() -> Path:
    """Only its data is used: importing the package would load pandas and take seconds."""
    package = importlib.util.find_spec("aiconfigurator_core")
    assert package is not None and package.origin is not None
    return Path(package.origin).parent


def _is_text(kernel: str, column: str) -> bool:
    if column in _MODULE_TEXT:
        return kernel.endswith("_module") or kernel in ("gdn", "kda")
    return column.endswith("_dtype") or column == "distribution"
