"""What the GPUs of one worker send each other in a layer."""

import math

import numpy as np

from harness.plan.costs.gpus import Gpu
from harness.plan.costs.steady import Floats
from harness.plan.costs.tables.files import Source, curve, measured, where
from splitserve.config.engines import Kernels

LINK_EFFICIENCY = 0.7  # of a link's rate, as TensorRT-LLM's all-to-all reaches in the GB200 table
_ALL_TO_ALL_MS = 0.02  # that table's time for one token, each way


def all_reduce_ms(gpu: Gpu, kernels: Kernels, num_gpus: int, num_values: Floats) -> Floats:
    """Of 16-bit values. Across machines, each GPU then reduces its share over the network."""
    near = min(num_gpus, gpu.domain)
    # A rack's tables end at the four GPUs of one tray, and a B200's switches are the same.
    system = "b200_sxm" if gpu.domain > 8 and near > 4 else gpu.table
    table = measured(Source(system, kernels), "custom_allreduce")
    found = min(np.unique(table["num_gpus"]), key=lambda count: abs(math.log(count / near)))
    times = curve(where(table, table["num_gpus"] == found), "message_size", num_values)
    # Each GPU of a ring moves (n - 1) / n of the message, and a tree has log n levels.
    times *= (1 - 1 / near) / (1 - 1 / found)
    times += times[0] * max(0.0, math.log(near, found) - 1)
    far_bytes = 2 * (1 - near / num_gpus) * 2 * num_values / near
    return np.asarray(times + far_bytes / (gpu.network_gb_per_s * 1e6 * LINK_EFFICIENCY))


def all_to_all_ms(gpu: Gpu, num_gpus: int, num_chosen: int, token_bytes: Floats) -> Floats:
    """There and back: a token goes once to each GPU that has one of its experts.

    The tables have this only for one model on one GPU, so it is computed from the links' rates.
    """
    copies = 1 - (1 - 1 / num_gpus) ** num_chosen  # to any one GPU
    near = min(num_gpus, gpu.domain)
    near_s = (near - 1) / (gpu.nvlink_gb_per_s or gpu.pcie_gb_per_s)
    far_s = (num_gpus - near) / gpu.network_gb_per_s
    moving_ms = token_bytes * copies * max(near_s, far_s) / (1e6 * LINK_EFFICIENCY)
    return 2 * _ALL_TO_ALL_MS + moving_ms
