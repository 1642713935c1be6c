"""GPU memory allocated as TensorRT-LLM's KV manager V2 does, through CUDA's virtual memory calls.

An ordinary tensor is shared by CUDA IPC, which works wherever the GPUs see each other. This kind
is shared by a fabric handle or a file descriptor, and where neither works UCX copies it slowly.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64

_PINNED = _DEVICE = 1
_READ_WRITE = 3
_HANDLE_TYPES = (8, 1, 0)  # fabric, file descriptor, none: the manager's order of preference


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("win32_metadata", ctypes.c_void_p),
        ("compression", ctypes.c_ubyte),
        ("is_rdma_capable", ctypes.c_ubyte),
        ("reserved", ctypes.c_ubyte * 6),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


class VirtualMemory:
    """For `torch.as_tensor`. CUDA must be in use already. It is freed when the process ends."""

    def __init__(self, num_bytes: int, cuda_index: int) -> None:
        cuda, size, zero = ctypes.CDLL("libcuda.so.1"), c_size_t(num_bytes), c_uint64(0)
        location, handle, address = _Location(_DEVICE, cuda_index), c_uint64(), c_uint64()
        choices = (
            _Properties(_PINNED, handle_type, location, is_rdma_capable=is_rdma_capable)
            for handle_type in _HANDLE_TYPES
            for is_rdma_capable in (1, 0)
        )
        failed = (
            all(cuda.cuMemCreate(byref(handle), size, byref(each), zero) for each in choices)
            or cuda.cuMemAddressReserve(byref(address), size, zero, zero, zero)
            or cuda.cuMemMap(address, size, zero, handle, zero)
            or cuda.cuMemSetAccess(
                address, size, byref(_Access(location, _READ_WRITE)), c_size_t(1)
            )
        )
        if failed:
            raise MemoryError("CUDA gave no virtual memory")
        self.__cuda_array_interface__ = {
            "shape": (num_bytes,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 3,
        }
