"""How each engine keeps the states of requests, for a model that has them.

The rules were read in the source of vLLM 0.31 and SGLang 0.5.21. TensorRT-LLM's are its defaults.
"""

import math
from typing import NamedTuple

from harness.plan.costs.gpu_model import GpuModel
from splitserve.config.engines import SGLANG_CACHED_STATES, Kernels
from splitserve.config.worker_shape import WorkerShape


class States(NamedTuple):
    """As `EngineSettings` has them."""

    num_blocks: int = 0
    interval: int = 0
    is_reserved: bool = False  # the engine sets them aside at its start, for its largest batch


class StateRules(NamedTuple):
    """For recurrent states."""

    num_cached: int  # the copies that a running request holds while there is a prefix cache
    num_drafting: int  # with drafts it holds one for each, and so many more
    interval: int  # the tokens between saved states. 0 if states lie in the KV's own blocks
    # The block sizes that it needs beside them, with latent attention and without, if any.
    latent_block: int = 0
    grouped_block: int = 0
    compressed_block: int = 256  # and for compressed attention, whose windows are a state too

    def block_size(
        self, model: GpuModel, worker: WorkerShape, num_drafts: int, multiple: int
    ) -> int:
        """Blocks that hold states grow until one layer's block holds one layer's state."""
        if self.interval or not model.recurrent:
            return multiple
        _, layer = model.recurrent[0]
        state_bytes = layer.state_bytes(worker) + num_drafts * layer.column_bytes(worker)
        return multiple * math.ceil(state_bytes / (multiple * model.page_bytes(worker)))

    def request_bytes(
        self, model: GpuModel, worker: WorkerShape, block_size: int, caches: bool, num_drafts: int
    ) -> float:
        num_copies = self.num_cached if caches else 1
        num_copies += num_drafts + self.num_drafting if num_drafts else 0
        if self.interval:
            return num_copies * model.state_bytes(worker)
        num_layers = sum(count for count, _ in model.recurrent)
        return num_copies * num_layers * block_size * model.page_bytes(worker)


STATE_RULES: dict[Kernels, StateRules] = {
    "vllm": StateRules(num_cached=2, num_drafting=0, interval=0, latent_block=128),
    "sglang": StateRules(
        num_cached=SGLANG_CACHED_STATES,
        num_drafting=1,
        interval=256,
        latent_block=64,
        grouped_block=64,
    ),
    "trtllm": StateRules(num_cached=1, num_drafting=1, interval=256, compressed_block=128),
}
