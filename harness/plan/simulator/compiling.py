"""How the simulator's functions, and the policy that they share with the router, are compiled."""

import contextlib
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import register_jitable

from splitserve.engine import ranks
from splitserve.policy import (
    bookkeeping,
    books,
    dispatcher,
    forecast,
    placement,
    queue,
    room,
    routing,
    speculation,
    step_costs,
)

F = TypeVar("F", bound=Callable[..., Any])

# Nothing compiled here allocates, so arrays are passed without counting references.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_POLICY = (
    bookkeeping,
    dispatcher,
    forecast,
    placement,
    queue,
    room,
    routing,
    speculation,
    step_costs,
)


def compiled(function: F) -> F:
    """For calls from compiled code alone. A wrapper for Python would double the time to compile."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def inlined(function: F) -> F:
    """For a function that takes the whole `World`, which a call would copy word by word."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS))


class _Notice(event.Listener):  # type: ignore[misc]
    """numba tells of a compilation only where its cache has nothing."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def on_start(self, started: event.Event) -> None:
        if started.data["dispatcher"].py_func is self._function:
            with contextlib.suppress(OSError):  # a plan outlives its terminal
                print("Compiling the simulator, as only a first run must.", file=sys.stderr)

    def on_end(self, ended: event.Event) -> None:
        pass


def entry_point(function: F) -> F:
    event.register("numba:compile", _Notice(function))
    # This names its cache files, so those of other sources are never opened.
    function.__qualname__ += "_" + _sources_digest()[:16]
    try:
        return cast(F, numba.njit(function, nogil=True, cache=True, **_OPTIONS))
    except RuntimeError:  # there is nowhere to write the cache
        return cast(F, numba.njit(function, nogil=True, **_OPTIONS))


def _sources_digest() -> str:
    """Of every file whose code is compiled in. numba itself watches only the entry point's."""
    paths = [Path(str(module.__file__)) for module in (*_POLICY, books, ranks)]
    paths += sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


# A policy function is compiled when compiled code first calls it.
for _module in _POLICY:
    for _function in vars(_module).values():
        if isinstance(_function, FunctionType) and _function.__module__ == _module.__name__:
            register_jitable(**_OPTIONS)(_function)
