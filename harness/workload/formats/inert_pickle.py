"""Unpickling that imports nothing and calls nothing: a class or function becomes a mere note."""

import pickle
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from harness.text_file import open_bytes
from harness.workload.limits import MAX_FILE_BYTES
from splitserve.errors import BadInput

# Nothing from these is loaded either. The list only tells a table from something else.
_DATA_PACKAGES = ("pandas", "numpy", "pyarrow", "datetime", "pytz", "zoneinfo", "dateutil")
_DATA_NAMES = ("slice", "bytearray", "object", "_reconstructor", "partial", "encode", "getattr")
_MOST_MEMORY_BYTES = 3 * MAX_FILE_BYTES


class Call:
    """What a pickle asked for: `name(*args)`, and then to be given `state`."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> Self:
        call = super().__new__(cls)
        call.args = args
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "Call":  # pandas 1.3 calls a `functools.partial`
        return type(self)(*args)

    def __repr__(self) -> str:
        return f"a pickled {self.name}"


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> type[Call]:
        if module.partition(".")[0] not in _DATA_PACKAGES and name not in _DATA_NAMES:
            raise BadInput(
                f"this pickle asks to run {f'{module}.{name}'[:80]!r}, which is no part of a "
                "table; nothing in it was run"
            )
        return type("Call", (Call,), {"name": name})


def load_inert(path: Path) -> Any:
    with open_bytes(path) as file, _memory_capped(_MOST_MEMORY_BYTES):
        try:
            return _InertUnpickler(file).load()
        except BadInput:
            raise
        except MemoryError:
            raise BadInput(
                f"it is damaged, or needs more than the limit of {_MOST_MEMORY_BYTES:,} bytes of "
                "memory: save the table as Parquet"
            ) from None
        except Exception as error:  # a damaged pickle can raise anything at all
            reason = str(error)[:200] or type(error).__name__
            raise BadInput(f"it is a damaged pickle: {reason}") from error


@contextmanager
def _memory_capped(num_bytes: int) -> Iterator[None]:
    """One damaged index makes the unpickler fill a table of up to 64 GB; this makes that fail."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + num_bytes
    with suppress(ValueError):  # macOS may refuse any such limit
        resource.setrlimit(resource.RLIMIT_AS, (cap if soft < 0 else min(cap, soft), hard))
    try:
        yield
    finally:
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
