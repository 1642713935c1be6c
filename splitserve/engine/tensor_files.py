"""Where each tensor of a safetensors checkpoint lies. Reads headers only, and needs no numpy."""

import math
from pathlib import Path
from typing import Annotated

import msgspec

from splitserve.errors import BadInput

ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_Size = Annotated[int, msgspec.Meta(ge=0)]


class StoredTensor(msgspec.Struct, frozen=True):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def find_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in _shards(folder):
        for name, tensor in _read_header(path).items():
            if name in tensors:
                raise BadInput(f"tensor {name} is in both {tensors[name].path} and {path}")
            tensors[name] = tensor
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


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            if prefix == b"version ":
                raise BadInput(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
            header_bytes = int.from_bytes(prefix, "little")
            if header_bytes > min(file_bytes - 8, _MAX_HEADER_BYTES):
                raise BadInput(f"{path} is cut short, or is not a safetensors file")
            header = msgspec.json.decode(file.read(header_bytes), type=dict)
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise BadInput(f"{path} has a damaged header: {error}") from error

    tensors = {}
    position = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        begin, end = entry.data_offsets
        tensor = StoredTensor(path, 8 + header_bytes + begin, entry.dtype, entry.shape)
        if begin != position or (entry.dtype in ITEM_BYTES and end - begin != tensor.num_bytes):
            raise BadInput(f"{path} has a damaged header: the offsets of {name} are wrong")
        tensors[name], position = tensor, end
    expected_bytes = 8 + header_bytes + position
    if expected_bytes != file_bytes:
        raise BadInput(
            f"{path} is cut short or damaged: it has {file_bytes} bytes, not {expected_bytes}"
        )
    return tensors
