"""Compile the kernels for this CPU, and write the object code to standard output."""

import os
import select
import sys
import threading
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
    machine = target_machine()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _exit_when_nobody_reads() -> None:
    """A worker that is killed while it waits for us must leave no process."""
    watcher = select.poll()
    watcher.register(sys.stdout, select.POLLERR)
    watcher.poll()
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_when_nobody_reads, daemon=True).start()
    sys.stdout.buffer.write(object_code())
