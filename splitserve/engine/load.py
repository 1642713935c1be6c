"""From a checkpoint's folder to a runner. Importing this loads neither torch nor numba."""

from pathlib import Path

from splitserve.config.model_config import ModelConfig
from splitserve.config.spec import Weights
from splitserve.engine.checkpoint import Checkpoint, open_checkpoint
from splitserve.engine.runner import Chunk, Runner, Sampling
from splitserve.errors import BadInput


def check_supported(folder: Path, weights: Weights, *, cuda: bool) -> None:
    """Refuse what `load_runner` would refuse, reading only the config and the files' headers."""
    _check_weights(weights, cuda=cuda)
    open_checkpoint(folder)


def kv_bytes_per_token(config: ModelConfig, *, cuda: bool) -> int:
    """fp32 on a CPU. On CUDA the KV has the checkpoint's type, taken here to have 16 bits."""
    return config.kv_values_per_token * (2 if cuda else 4)


def load_runner(
    folder: Path,
    *,
    weights: Weights,
    num_blocks: int,
    block_size: int,
    cuda: bool = False,
    num_threads: int = 1,
) -> Runner:
    """A runner that has run once. `bf16` weights means the checkpoint's own, whatever they are."""
    _check_weights(weights, cuda=cuda)
    checkpoint = open_checkpoint(folder)
    runner: Runner
    if cuda:
        runner = _cuda_runner(checkpoint, num_blocks, block_size)
    else:
        from splitserve.engine.cpu.runner import CpuRunner

        int8 = weights == "int8"
        runner = CpuRunner(checkpoint, num_blocks, block_size, int8=int8, num_threads=num_threads)
    runner.run([Chunk([0], 0, [0], Sampling())])
    return runner


def _check_weights(weights: Weights, *, cuda: bool) -> None:
    offered = ("bf16",) if cuda else ("bf16", "int8")
    if weights not in offered:
        raise BadInput(
            f"the embedded engine has no {weights} weights on {'a GPU' if cuda else 'a CPU'}: "
            f"use --weights {' or '.join(offered)}"
        )


def _cuda_runner(checkpoint: Checkpoint, num_blocks: int, block_size: int) -> Runner:
    import torch

    from splitserve.engine.torch_runner import TorchRunner

    if not torch.cuda.is_available():
        raise BadInput(f"torch {torch.__version__} sees no CUDA device; use --device cpu")
    try:
        return TorchRunner(checkpoint, num_blocks, block_size, torch.device("cuda", 0))
    except torch.OutOfMemoryError as error:
        raise BadInput(
            f"the weights and {num_blocks} KV blocks do not fit the GPU: lower --kv-blocks"
        ) from error
