"""Steps by the host's clock, beside the torch path and what each must read and compute."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.gpu_check.models import BLOCK_SIZE, random_tokens, scattered_tables
from benchmarks.gpu_check.results import Ceilings, StepTime
from splitserve.engine.gpu.runner import GpuRunner
from splitserve.engine.model import Model
from splitserve.engine.runner import Chunk, Sampling
from splitserve.engine.torch_runner import TorchRunner
from splitserve.policy.step_costs import StepWork

_GREEDY = Sampling()
# By name: the length of a prompt (or 0), the decodes' contexts, and how they sample.
STEPS: dict[str, tuple[int, list[int], Sampling]] = {
    "Decode, batch 1, context 1,024": (0, [1024], _GREEDY),
    "Decode, batch 8, context 1,024": (0, [1024] * 8, _GREEDY),
    "Decode, batch 64, context 128": (0, [128] * 64, _GREEDY),
    "Decode, batch 64, context 1,024": (0, [1024] * 64, _GREEDY),
    "The same with top-p 0.9": (0, [1024] * 64, Sampling(0.7, top_p=0.9)),
    "Decode, batch 64, one context of 32,768 and 63 of 520": (0, [32768] + [520] * 63, _GREEDY),
    "Decode, batch 64, context 4,096": (0, [4096] * 64, _GREEDY),
    "Decode, batch 256, context 1,024": (0, [1024] * 256, _GREEDY),
    "Prefill, 128 tokens": (128, [], _GREEDY),
    "Prefill, 512 tokens": (512, [], _GREEDY),
    "Prefill, 2,048 tokens": (2048, [], _GREEDY),
    "Prefill, 8,192 tokens": (8192, [], _GREEDY),
    "Prefill of 512 with 64 decodes at 1,024": (512, [1024] * 64, _GREEDY),
}
_SPARE_BYTES = 12 << 30  # for activations, and for what the torch path gathers
_DURATION_S = 1.5  # long enough for the GPU to settle at its power limit


def measure_ceilings() -> Ceilings:
    source = torch.randn(1 << 30, dtype=torch.bfloat16, device="cuda")
    target, size = torch.empty_like(source), 8192
    left, right = source[: 2 * size * size].view(2, size, size)

    def each_ms(launch: Callable[[], object]) -> float:
        def ten_times() -> None:
            for _ in range(10):
                launch()
            torch.cuda.synchronize()

        return statistics.median(_times_ms(ten_times)) / 10

    return Ceilings(
        memory_gb_per_s=2 * source.nbytes / each_ms(lambda: target.copy_(source)) / 1e6,
        bf16_tflops=2 * size**3 / each_ms(lambda: left @ right.T) / 1e9,
    )


def chunks_of(model: Model, name: str) -> list[Chunk]:
    num_prompt, contexts, sampling = STEPS[name]
    *tables, prompt_table = scattered_tables([*contexts, num_prompt])
    tokens = random_tokens(model, len(contexts), seed=0)
    chunks = [
        Chunk([token], context - 1, table, sampling)
        for token, context, table in zip(tokens, contexts, tables, strict=True)
    ]
    if num_prompt:
        chunks.append(Chunk(random_tokens(model, num_prompt, seed=1), 0, prompt_table, sampling))
    return chunks


def time_steps(model: Model) -> list[StepTime]:
    """Leaves out the steps whose KV does not fit this GPU."""
    torch.cuda.empty_cache()
    most_blocks = (torch.cuda.mem_get_info()[0] - _SPARE_BYTES) // (BLOCK_SIZE * _kv_bytes(model))
    steps = {name: chunks_of(model, name) for name in STEPS}
    sizes = {name: sum(len(chunk.blocks) for chunk in chunks) for name, chunks in steps.items()}
    names = [name for name in steps if sizes[name] <= most_blocks]
    if not names:
        return []
    runner = GpuRunner(model, max(sizes[name] for name in names), BLOCK_SIZE, max_batch_size=256)
    runner.pool.normal_()  # zeros would draw less power, and so run faster
    ours = {name: _times_ms(partial(runner.run, steps[name])) for name in names}
    del runner
    timed = []
    for name in names:
        torch.cuda.empty_cache()
        reference = TorchRunner(model, sizes[name], BLOCK_SIZE)
        reference.pool.normal_()
        torch_ms = statistics.median(_times_ms(partial(reference.run, steps[name])))
        del reference
        timed.append(_step_time(model, name, ours[name], torch_ms))
    return timed


def _kv_bytes(model: Model) -> int:
    return model.config.kv_values_per_token * model.head.itemsize


def _step_time(model: Model, name: str, times_ms: list[float], torch_ms: float) -> StepTime:
    """Counts each matrix and each token's KV once, and only the causal half of attention."""
    config, (num_prompt, contexts, _) = model.config, STEPS[name]
    work = StepWork(num_prompt, num_prompt**2 / 2, len(contexts), sum(contexts))
    in_layers = sum(
        matrix.numel()
        for layer in model.layers
        for matrix in (layer.qkv, layer.output, layer.gate_up, layer.down)
    )
    for_each_pair = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_size
    multiply_adds = (
        in_layers * (num_prompt + len(contexts))
        + model.head.numel() * (bool(num_prompt) + len(contexts))
        + for_each_pair * (work.num_prefill_pairs + sum(contexts))
    )
    weight_bytes = (in_layers + model.head.numel()) * model.head.itemsize
    return StepTime(
        name=name,
        work=work,
        gb=(weight_bytes + _kv_bytes(model) * (num_prompt + sum(contexts))) / 1e9,
        tflop=2 * multiply_adds / 1e12,
        ms=statistics.median(times_ms),
        slowest_ms=max(times_ms),
        torch_ms=torch_ms,
    )


def _times_ms(run: Callable[[], object]) -> list[float]:
    run()
    times_ms: list[float] = []
    while len(times_ms) < 3 or sum(times_ms) < 1000 * _DURATION_S:
        began = time.perf_counter()
        run()
        times_ms.append(1000 * (time.perf_counter() - began))
    return times_ms
