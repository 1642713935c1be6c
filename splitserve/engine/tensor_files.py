"""The tensors of a safetensors checkpoint, single or sharded."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from safetensors import SafetensorError, safe_open

from splitserve.errors import BadInput

if TYPE_CHECKING:
    from numpy.typing import NDArray

ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}


class StoredTensor(msgspec.Struct, frozen=True):
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def read(self) -> "NDArray[Any]":
        """A copy, so that the file adds nothing to the worker's memory."""
        import ml_dtypes  # noqa: F401  (gives numpy its bfloat16)

        with _opened(self.path) as file:
            array: NDArray[Any] = file.get_tensor(self.name)
        return array


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def find_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Reads headers only."""
    tensors: dict[str, StoredTensor] = {}
    for path in _shards(folder):
        with _opened(path) as file:
            for name in file.offset_keys():
                if name in tensors:
                    raise BadInput(f"tensor {name} is in both {tensors[name].path} and {path}")
                entry = file.get_slice(name)
                shape = tuple(entry.get_shape())
                tensors[name] = StoredTensor(path, name, entry.get_dtype(), shape)
    return tensors


def _shards(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        others = [p.name for p in folder.iterdir() if p.suffix in (".bin", ".pth", ".pt", ".gguf")]
        hint = f"; convert {min(others)} to safetensors" if others else ""
        raise BadInput(f"{folder} has neither {single.name} nor {index.name}{hint}")
    try:
        content = index.read_bytes().removeprefix(b"\xef\xbb\xbf")
        names = set(msgspec.json.decode(content, type=_Index).weight_map.values())
    except OSError as error:
        raise BadInput(f"cannot read {index}: {error.strerror}") from error
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise BadInput(f"{index} is damaged: {error}") from error
    for name in names:
        if "/" in name or "\0" in name:
            raise BadInput(f"{index} names {name!r}, which is not a file beside it")
    return [folder / name for name in sorted(names)]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as start:
            if start.read(8) == b"version ":
                raise BadInput(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        with safe_open(path, "numpy", backend="pread") as file:
            yield file
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise BadInput(f"{path} is cut short or has a damaged header: {error}") from error
