"""A GPU worker's step costs: its layers' kernel times, and its family's fitted constants."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from harness.plan.costs.fitted import Constants
from harness.plan.costs.gpus import GPUS
from harness.plan.costs.kernel_tables import Heads
from harness.plan.costs.layers.attention import Attention
from harness.plan.costs.layers.layer import COUNTS, TOKEN_COUNTS, Layer, LayerTime, bytes_per_ms
from harness.plan.costs.layers.layer import TILE_ROWS as TILE_ROWS
from harness.plan.costs.layers.mlp import Mlp
from harness.plan.costs.steady import Shape
from splitserve.config.model_config import ModelConfig
from splitserve.config.spec import Device, Weights
from splitserve.config.worker_shape import WorkerShape
from splitserve.policy.step_costs import StepCosts

_HEAD_EFFICIENCY = 0.7  # of the 16-bit peak, as large products reach in the tables
_LINK_EFFICIENCY = 0.7
_TRANSFER_BASE_MS = 0.5
_RUNTIME_GB = 3.8  # CUDA's context, graphs and workspaces, as aiconfigurator-core allows


@dataclass(frozen=True)
class GpuModel:
    """A model at one precision on one kind of GPU."""

    device: Device
    weights: Weights
    layers: tuple[tuple[int, Layer], ...]  # how many of each
    num_layers: int
    width: int
    mlp_width: int
    heads: Heads
    vocab_size: int
    shares_embedding: bool

    @classmethod
    def of(cls, config: ModelConfig, device: Device, weights: Weights) -> "GpuModel":
        count, width = config.num_hidden_layers, config.hidden_size
        heads = Heads(config.num_attention_heads, config.num_kv_heads, config.head_size)
        kv_dtype = "fp8" if weights in ("nvfp4", "fp8") else "bfloat16"
        layers = (
            (count, Attention(width, heads, weights, kv_dtype)),
            (count, Mlp(width, config.intermediate_size, weights)),
        )
        sizes = (count, width, config.intermediate_size, heads, config.vocab_size)
        return cls(device, weights, layers, *sizes, config.tie_word_embeddings)

    def kv_bytes_per_token(self, tp: int) -> int:
        worker = WorkerShape(self.device, tp)
        return sum(count * layer.kv_bytes_per_token(worker) for count, layer in self.layers)

    def weight_bytes(self, tp: int) -> float:
        worker = WorkerShape(self.device, tp)
        tables = (2 - self.shares_embedding) * 2 * self.vocab_size * self.width / tp
        return sum(count * layer.weight_bytes(worker) for count, layer in self.layers) + tables

    def free_bytes(self, tp: int, max_num_tokens: int, max_batch_size: int) -> float:
        """What is left of a GPU for the KV."""
        activations = max_num_tokens * 2 * (4 * self.width + 3 * self.mlp_width / tp)
        logits = max_batch_size * 4 * self.vocab_size
        memory = (GPUS[self.device].memory_gb - _RUNTIME_GB) * 1e9
        return memory - self.weight_bytes(tp) - activations - logits

    def limit_qps(self, shape: Shape) -> float:
        """One GPU's rate with arithmetic at its peak, and the KV read at its memory's."""
        gpu, worker = GPUS[self.device], WorkerShape(self.device)
        operations = sum(count * layer.operations(worker, shape) for count, layer in self.layers)
        read_s = shape.context * self.kv_bytes_per_token(1) / (gpu.memory_gb_per_s * 1e9)
        return 1 / (operations / (gpu.tflops[self.weights] * 1e12) + read_s)


def gpu_costs(model: GpuModel, tp: int, constants: Constants, link_gb_per_s: float) -> StepCosts:
    gpu, layers, worker = GPUS[model.device], model.num_layers, WorkerShape(model.device, tp)
    time = _kernel_times(model, worker)
    # Where fewer rows were measured to take longer, an engine would pad them.
    products_ms = np.minimum.accumulate(time.products_ms[::-1])[::-1]
    # The efficiency is that of arithmetic, so it leaves alone the time to read the weights.
    token_ms = products_ms[-1] / COUNTS[-1] + time.between_ms
    corrected_ms = COUNTS * (time.between_ms + token_ms * (1 / constants.efficiency - 1))
    layers_ms = products_ms + corrected_ms + time.exchange_ms
    layers_ms += max(time.launch_ms + layers * constants.layer_us / 1000, -products_ms[0] / 2)

    head = model.vocab_size * model.width / tp
    sample_ms = 2 * head / (gpu.tflops["bf16"] * 1e9 * _HEAD_EFFICIENCY)
    sample_ms += 8 * model.vocab_size / bytes_per_ms(worker)  # logits in 32 bits, written and read
    dense_ms = np.maximum.accumulate(layers_ms + 2 * head / bytes_per_ms(worker))
    kv_bytes = model.kv_bytes_per_token(tp)
    return StepCosts(
        token_counts=TOKEN_COUNTS,
        dense_ms=tuple(round(float(ms), 4) for ms in dense_ms),
        prefill_step_ms=time.prefill_step_ms + layers * constants.prefill_layer_us / 1000,
        prefill_token_ms=time.prefill_token_ms / constants.efficiency,
        pair_ms=time.pair_ms / constants.efficiency,
        decode_ms=time.decode_ms + sample_ms,
        context_token_ms=max(time.context_token_ms, kv_bytes / (gpu.memory_gb_per_s * 1e6)),
        request_ms=constants.request_ms + sample_ms,
        transfer_base_ms=_TRANSFER_BASE_MS,
        transfer_token_ms=kv_bytes / (link_gb_per_s * 1e6 * _LINK_EFFICIENCY),
    )


@cache
def _kernel_times(model: GpuModel, worker: WorkerShape) -> LayerTime:
    return LayerTime.total([(count, layer.time(worker)) for count, layer in model.layers])
