"""A pickled DataFrame, as MLPerf ships OpenOrca, taken apart without pandas."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.workload.columns import Batch, Chosen, Column
from harness.workload.formats.inert_pickle import Call, load_inert
from harness.workload.formats.records import batches_of, in_batches, records_in
from harness.workload.limits import MAX_FILE_BYTES, MAX_ROWS, check_limit
from harness.workload.matching import batch_of
from splitserve.errors import BadInput
from splitserve.files import MAX_DEPTH

_BYTES_A_VALUE, _BYTES_A_LIST = 6, 32  # about what a token id and a record take as text


def read_pickle(path: Path, chosen: Chosen, notes: list[str]) -> Iterator[Batch]:
    content = load_inert(path)
    if not isinstance(content, Call):
        _check_unpacked(content)
        yield from batches_of(
            in_batches(enumerate(records_in(content, chosen), 1)), "row", chosen, notes
        )
        return
    try:
        columns = _frame_columns(content, chosen)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise BadInput(
            f"it holds {content!r} in a form that is not known here: save the table as Parquet"
        ) from error
    _check_unpacked([column.cells for column in columns.values()])
    yield columns


def _check_unpacked(content: Any) -> None:
    """A pickle holds a repeated value once, and may even hold a list within itself."""
    level, num_bytes = [content], 0
    for _ in range(MAX_DEPTH):
        num_bytes += sum(len(each) for each in level if isinstance(each, str | bytes | np.ndarray))
        level = [each for each in level if isinstance(each, dict | list | tuple | set | frozenset)]
        num_bytes += _BYTES_A_LIST * len(level) + _BYTES_A_VALUE * sum(map(len, level))
        check_limit(num_bytes, MAX_FILE_BYTES, "bytes when unpacked")
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for some in inner for each in some if not isinstance(each, int | float)]
    if level:
        raise BadInput(f"it is nested more than {MAX_DEPTH} deep")


def _frame_columns(frame: Call, chosen: Chosen) -> Batch:
    manager = frame.state.get("_mgr") or frame.state["_data"]
    if manager.state:  # before pandas 1.3
        parts = manager.state[3]["0.14.1"]
        axes, blocks = parts["axes"], [(b["values"], b["mgr_locs"]) for b in parts["blocks"]]
    else:
        axes, blocks = manager.args[1], [block.args[:2] for block in manager.args[0]]
    names = [name if isinstance(name, str) else "" for name in _array(axes[0].args[1]["data"])]
    # A block holds the columns of one type, and says where in the frame they are.
    homes = {
        position: (values, row)
        for values, placement in blocks
        for row, position in enumerate(_positions(placement, len(names)))
    }

    def column_at(position: int) -> Column:
        values, row = homes[position]
        column = np.atleast_2d(_array(values))[row]
        check_limit(len(column), MAX_ROWS, "rows")
        cells = [_plain(cell) for cell in column.tolist()]
        return Column(names[position], cells, range(1, len(cells) + 1), "row")

    batch = batch_of(names, chosen, column_at)
    if len({len(column.cells) for column in batch.values()}) > 1:
        raise ValueError("columns differ in length")
    return batch


def _positions(placement: Call, num_columns: int) -> list[int]:
    if placement.name == "slice":
        return list(range(num_columns)[slice(*placement.args)])
    return list(_array(placement).tolist())


def _plain(cell: Any) -> Any:
    if not isinstance(cell, Call):
        return cell
    if cell.name == "scalar":
        return np.frombuffer(_bytes(cell.args[1]), _dtype(cell.args[0])).item()
    return _array(cell) if cell.name in ("_reconstruct", "_frombuffer") else cell


def _array(call: Call) -> NDArray[Any]:
    if call.name == "_frombuffer":
        data, dtype, shape, order = call.args[:4]
        return np.frombuffer(_bytes(data), _dtype(dtype)).reshape(shape, order=order)
    if call.name == "_reconstruct":
        _, shape, dtype, is_fortran, data = call.state
        if isinstance(data, list):  # objects are listed in C order, whatever the array's own
            return np.fromiter(data, object, len(data)).reshape(shape)
        values = np.frombuffer(_bytes(data), _dtype(dtype))
        return values.reshape(shape, order="F" if is_fortran else "C")
    if isinstance(call.state, dict):  # strings that Arrow holds, the default from pandas 3
        return np.array(_arrow_strings(call.state.get("_pa_array") or call.state["_data"]), object)
    if call.args[0].name in ("StringArray", "DatetimeArray"):
        return _array(call.state[1])
    raise TypeError(call.name)


def _dtype(call: Call) -> np.dtype[Any]:
    code, byte_order = call.args[0], call.state[1]
    # A time counts from 1970.
    dtype: np.dtype[Any] = np.dtype(byte_order + ("i8" if code == "M8" else code))
    if dtype.kind not in "iufb":
        raise TypeError(code)
    return dtype


def _bytes(data: Any) -> bytes | bytearray:
    if isinstance(data, bytes | bytearray):
        return data
    if data.name == "encode":  # protocol 2 has no bytes of its own
        return str(data.args[0]).encode("latin-1")
    return _bytes(data.args[0]) if data.args else b""


def _arrow_strings(call: Call) -> list[str]:
    if call.name == "chunked_array":
        return [text for chunk in call.args[0] for text in _arrow_strings(chunk)]
    kind, length, _, start, (_, offsets, characters) = call.args[0][:5]
    width = {"string": np.int32, "large_string": np.int64}[kind.args[0]]
    ends = np.frombuffer(_bytes(offsets), width)[start : start + length + 1]
    if (np.diff(ends) < 0).any():
        raise ValueError("offsets go backwards")
    content = _bytes(characters)
    return [content[a:b].decode() for a, b in pairwise(ends.tolist())]
