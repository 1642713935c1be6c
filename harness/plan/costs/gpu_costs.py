"""A GPU worker's step costs: measured kernel times, and its family's fitted constants."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from harness.plan.costs import kernel_tables
from harness.plan.costs.fitted import Constants
from harness.plan.costs.gpus import GPUS, WEIGHT_BYTES
from harness.plan.costs.kernel_tables import Floats, Heads
from harness.plan.costs.steady import Shape
from splitserve.config.model_config import ModelConfig
from splitserve.config.spec import Device, Weights
from splitserve.policy.step_costs import StepCosts

# Kernels work in tiles of rows, so time jumps just past each multiple of this.
TILE_ROWS = 256
_TOKEN_COUNTS = (
    *(1, 32, 64, 128, 192),
    *(rows + past for rows in range(TILE_ROWS, 2048, TILE_ROWS) for past in (0, 1)),
    *(2048, 3072, 4096, 8192, 16384),
)
_MEMORY_EFFICIENCY = 0.88  # what the best kernels in the tables reach on data that is not cached
_HEAD_EFFICIENCY = 0.7  # of the 16-bit peak, as large products reach in the tables
_LINK_EFFICIENCY = 0.7
_TRANSFER_BASE_MS = 0.5
_RUNTIME_GB = 3.8  # CUDA's context, graphs and workspaces, as aiconfigurator-core allows


@dataclass(frozen=True)
class GpuModel:
    """A model at one precision on one kind of GPU."""

    device: Device
    weights: Weights
    num_layers: int
    width: int
    mlp_width: int
    heads: Heads
    vocab_size: int
    shares_embedding: bool

    @classmethod
    def of(cls, config: ModelConfig, device: Device, weights: Weights) -> "GpuModel":
        return cls(
            device,
            weights,
            config.num_hidden_layers,
            config.hidden_size,
            config.intermediate_size,
            Heads(config.num_attention_heads, config.num_kv_heads, config.head_size),
            config.vocab_size,
            config.tie_word_embeddings,
        )

    @property
    def kv_dtype(self) -> str:
        return "fp8" if self.weights in ("nvfp4", "fp8") else "bfloat16"

    def heads_on_one(self, tp: int) -> Heads:
        """With fewer KV heads than GPUs, each GPU keeps a copy of one."""
        return Heads(self.heads.num_query // tp, -(-self.heads.num_kv // tp), self.heads.size)

    def matrices(self, tp: int) -> list[tuple[int, int]]:
        """One GPU's share of a layer's four products, as outputs and inputs."""
        heads, mlp = self.heads_on_one(tp), -(-self.mlp_width // tp)
        return [
            ((heads.num_query + 2 * heads.num_kv) * heads.size, self.width),
            (self.width, heads.num_query * heads.size),
            (2 * mlp, self.width),
            (self.width, mlp),
        ]

    def num_parameters(self, tp: int) -> int:
        return self.num_layers * sum(n * k for n, k in self.matrices(tp))

    def kv_bytes_per_token(self, tp: int) -> int:
        heads = self.heads_on_one(tp)
        return 2 * self.num_layers * heads.num_kv * heads.size * (1 + (self.kv_dtype != "fp8"))

    def weight_bytes(self, tp: int) -> float:
        tables = (2 - self.shares_embedding) * 2 * self.vocab_size * self.width / tp
        return self.num_parameters(tp) * WEIGHT_BYTES[self.weights] + tables

    def free_bytes(self, tp: int, max_num_tokens: int, max_batch_size: int) -> float:
        """What is left of a GPU for the KV."""
        activations = max_num_tokens * 2 * (4 * self.width + 3 * self.mlp_width / tp)
        logits = max_batch_size * 4 * self.vocab_size
        memory = (GPUS[self.device].memory_gb - _RUNTIME_GB) * 1e9
        return memory - self.weight_bytes(tp) - activations - logits

    def limit_qps(self, shape: Shape) -> float:
        """One GPU's rate with arithmetic at its peak, and the KV read at its memory's."""
        gpu = GPUS[self.device]
        operations = 2 * self.num_parameters(1) * (shape.prompt + shape.decodes)
        operations += 4 * self.num_layers * self.heads.num_query * self.heads.size * shape.pairs
        read_s = shape.context * self.kv_bytes_per_token(1) / (gpu.memory_gb_per_s * 1e9)
        return 1 / (operations / (gpu.tflops[self.weights] * 1e12) + read_s)


def gpu_costs(model: GpuModel, tp: int, constants: Constants, link_gb_per_s: float) -> StepCosts:
    gpu, layers = GPUS[model.device], model.num_layers
    bytes_per_ms = gpu.memory_gb_per_s * 1e6 * _MEMORY_EFFICIENCY
    counts = np.array(_TOKEN_COUNTS, np.float64)
    products_ms, exchange_ms, prefill, decode = _layer_kernels(model, tp)

    # Two norms with their residuals, and the gated activation, read and write 16-bit values. The
    # tables' narrow products include quantizing their input, which an engine fuses into these.
    per_width, per_mlp = (8, 3) if model.weights == "bf16" else (4, 1)
    between_ms = 2 * (per_width * model.width + per_mlp * model.mlp_width / tp) / bytes_per_ms
    # The efficiency is that of arithmetic, so it leaves alone the time to read the weights.
    token_ms = products_ms[-1] / counts[-1] + between_ms
    corrected_ms = counts * (between_ms + token_ms * (1 / constants.efficiency - 1))
    layer_ms = products_ms + corrected_ms + exchange_ms
    layer_ms += max(decode.launch_ms + constants.layer_us / 1000, -products_ms[0] / 2)

    head = model.vocab_size * model.width / tp
    sample_ms = 2 * head / (gpu.tflops["bf16"] * 1e9 * _HEAD_EFFICIENCY)
    sample_ms += 8 * model.vocab_size / bytes_per_ms  # logits in 32 bits, written and read
    dense_ms = np.maximum.accumulate(layers * layer_ms + 2 * head / bytes_per_ms)
    kv_bytes = model.kv_bytes_per_token(tp)
    return StepCosts(
        token_counts=_TOKEN_COUNTS,
        dense_ms=tuple(round(float(ms), 4) for ms in dense_ms),
        prefill_step_ms=layers * (prefill.launch_ms + constants.prefill_layer_us / 1000),
        prefill_token_ms=layers * prefill.token_ms / constants.efficiency,
        pair_ms=layers * prefill.pair_ms / constants.efficiency,
        decode_ms=layers * decode.token_ms + sample_ms,
        context_token_ms=max(layers * decode.pair_ms, kv_bytes / (gpu.memory_gb_per_s * 1e6)),
        request_ms=constants.request_ms + sample_ms,
        transfer_base_ms=_TRANSFER_BASE_MS,
        transfer_token_ms=kv_bytes / (link_gb_per_s * 1e6 * _LINK_EFFICIENCY),
    )


@cache
def _layer_kernels(
    model: GpuModel, tp: int
) -> tuple[Floats, Floats, kernel_tables.AttentionLine, kernel_tables.AttentionLine]:
    """One layer's products and all-reduces at each token count, and its two kinds of attention."""
    gpu, counts = GPUS[model.device], np.array(_TOKEN_COUNTS, np.float64)
    products_ms = np.zeros_like(counts)
    for n, k in model.matrices(tp):
        # A small matrix is timed from the L2 cache, but a real step reads it from memory.
        read_ms = n * k * WEIGHT_BYTES[model.weights] / (gpu.memory_gb_per_s * 1e6)
        measured_ms = kernel_tables.gemm_ms(gpu.table, model.weights, counts, n, k)
        products_ms += np.maximum(measured_ms, read_ms / _MEMORY_EFFICIENCY)
    # Where fewer rows were measured to take longer, an engine would pad them.
    products_ms = np.minimum.accumulate(products_ms[::-1])[::-1]
    exchange_ms = np.zeros_like(counts)
    if tp > 1:
        exchange_ms = 2 * kernel_tables.all_reduce_ms(gpu.table, tp, counts * model.width)
    heads = model.heads_on_one(tp)
    return (
        products_ms,
        exchange_ms,
        kernel_tables.prefill_attention(gpu.table, heads, model.kv_dtype),
        kernel_tables.decode_attention(gpu.table, heads, model.kv_dtype),
    )
