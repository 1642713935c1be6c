"""What the kernels are shaped to: this CPU, or the one that numba's variables name."""

import ctypes
import functools
import os
import platform
from typing import Any

import llvmlite.binding as llvm

CPU_NAME: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES: str = os.environ.get("NUMBA_CPU_FEATURES", llvm.get_host_cpu_features().flatten())

# Shapes change the speed but never a result, since a lane's arithmetic is its own. The variable
# lets any CPU run the shapes of another, which is how both are tested on one machine.
_HAS_AVX512 = "+avx512f" in FEATURES.split(",")
LANES = {"8": 8, "16": 16}.get(os.environ.get("SPLITSERVE_LANES", ""), 16 if _HAS_AVX512 else 8)
# Sums fill the registers, less those for operands: 24 of AVX-512's 32, and 12 of AVX2's 16.
MATMUL_ROWS = 12 if LANES == 16 else 6
ATTENTION_ROWS = 6
ATTENTION_VECTORS = 4 if LANES == 16 else 2

# The exceptions: the fast mode rounds otherwise with these, whose tiles need 16 lanes.
HAS_VNNI = LANES == 16 and "+avx512vnni" in FEATURES.split(",")
HAS_BF16_DOT = HAS_VNNI and "+avx512bf16" in FEATURES.split(",")
HAS_AMX = {"+amx-int8", "+amx-bf16", "+avx512bf16", "+avx512vbmi"} <= set(FEATURES.split(","))

PANEL_COLUMNS = 2 * LANES
# Matrices and activations are padded with zeros to a multiple of this many columns.
PADDED_COLUMNS = 64

LOOKS_UP_BYTES = {8: "+avx2", 16: "+avx512bw"}[LANES] in FEATURES.split(",")
WIDENS_FP16 = platform.machine() != "x86_64" or "+f16c" in FEATURES.split(",")


def padded(columns: int) -> int:
    return -(-columns // PADDED_COLUMNS) * PADDED_COLUMNS


@functools.cache
def may_use_tiles() -> bool:
    """Linux lets a process use AMX only once it has asked, and before 5.16 not at all."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return HAS_AMX and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"  # as numba's JIT has it
    return target.create_target_machine(
        CPU_NAME, FEATURES, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )
