"""Compile the kernels for this CPU, and write the object code to standard output."""

import sys
from typing import Any

import llvmlite.binding as llvm
from numba import types

from splitserve.engine.cpu.kernels.forward import forward
from splitserve.engine.cpu.records import ENTRY_POINT
from splitserve.engine.cpu.target import target_machine


def object_code() -> bytes:
    dispatcher: Any = forward
    dispatcher.compile(types.void(types.int64, types.int64, types.int64))
    (kernel,) = dispatcher.overloads.values()
    module = llvm.parse_assembly(kernel.library.get_llvm_str())
    module.get_function(kernel.fndesc.llvm_func_name).name = ENTRY_POINT
    return bytes(target_machine().emit_object(module))


if __name__ == "__main__":
    sys.stdout.buffer.write(object_code())
