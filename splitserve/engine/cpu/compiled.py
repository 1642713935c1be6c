"""Compiling the kernels once for a machine, however many workers start together.

A child process compiles, and a worker loads only the object code. Importing numba and loading its
own cache would cost every worker a second and a hundred megabytes.
"""

import ctypes
import fcntl
import functools
import hashlib
import logging
import os
import subprocess
import sys
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from splitserve.engine.cpu.records import ENTRY_POINT
from splitserve.engine.cpu.target import CPU_NAME, FEATURES, LANES, target_machine
from splitserve.errors import BadInput, RunFailed
from splitserve.files import cache_dir, write_atomically

_SOURCES = Path(__file__).parent
_CHECKSUM_BYTES = 32

_log = logging.getLogger(__name__)


class Kernels:
    """Owns the machine code."""

    def __init__(self, code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        # numba's convention: where to put the result and an exception, then the arguments.
        kind = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4, ctypes.c_int64)
        self._forward = kind(self._engine.get_function_address(ENTRY_POINT))

    def forward(self, model: bytes, batch: bytes, thread: int) -> None:
        """ctypes releases the GIL for the length of the call."""
        result, exception = ctypes.c_void_p(), ctypes.c_void_p()
        status = self._forward(ctypes.byref(result), ctypes.byref(exception), model, batch, thread)
        assert status <= 0, "a kernel raised an exception"


@functools.cache
def load_kernels() -> Kernels:
    return Kernels(cached_code(cache_dir() / "kernels"))


def cached_code(folder: Path) -> bytes:
    path = folder / f"{_sources_digest()}.bin"
    if code := _read(path):
        return code
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            # The first worker compiles; the others wait here, then load what it left.
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (code := _read(path)):
                code = _compile()
                write_atomically(path, hashlib.sha256(code).digest() + code)
    except (OSError, BadInput) as error:
        _log.warning("the kernels cannot be cached, so every start compiles them: %s", error)
    return code or _compile()


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _compile() -> bytes:
    _log.info("compiling the kernels for this CPU")
    # numba's own settings would change the code, but not the name that it is cached under.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
    environment |= {"NUMBA_CPU_NAME": CPU_NAME, "NUMBA_CPU_FEATURES": FEATURES}
    # numba would optimize a kernel again within each of its callers. The child does it once.
    environment["NUMBA_OPT"] = "0"
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    command = [sys.executable, "-P", "-m", f"{__package__}.kernels"]
    child = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    if child.returncode:
        details = child.stderr.decode(errors="replace").strip() or f"status {child.returncode}"
        raise RunFailed(f"the CPU kernels did not compile: {details}")
    return child.stdout


def _sources_digest() -> str:
    digest = hashlib.sha256(f"{llvmlite.__version__} {CPU_NAME} {FEATURES} {LANES}".encode())
    for path in sorted(_SOURCES.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
