"""From a deployment to what computes its steps. Importing this loads neither torch nor numba."""

import contextlib
import os
from pathlib import Path

from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.model_config import ModelConfig, config_file, language_model_keys
from splitserve.config.spec import KvDtype, Spec, Weights
from splitserve.engine.architecture import check_architecture
from splitserve.engine.checkpoint import Checkpoint, open_checkpoint
from splitserve.engine.emulated import EmulatedRunner
from splitserve.engine.runner import Chunk, Runner, Sampling
from splitserve.engine.stepper import EmulatedStepper, RealStepper, Stepper
from splitserve.errors import BadInput


def reads_weights(deployment: Deployment) -> bool:
    return deployment.backend != "emulated"


def read_vocab_size(folder: Path) -> int:
    """All that an emulation needs of its config, which is not in its family's published form."""
    return int(language_model_keys(config_file(folder))["vocab_size"])


def load_engine(deployment: Deployment, group: WorkerGroup) -> tuple[Runner, Stepper]:
    """The one place that chooses between the emulation and the embedded engine."""
    folder, settings = Path(deployment.checkpoint), group.engine
    runner: Runner
    if not reads_weights(deployment):
        # Many of these share the router's cores, and catch up after a delay: let it go first.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        assert group.costs
        runner = EmulatedRunner(settings.num_blocks, settings.block_size, read_vocab_size(folder))
        return runner, EmulatedStepper(runner, group.costs)
    runner = load_runner(
        folder,
        weights=deployment.weights,
        num_blocks=settings.num_blocks,
        block_size=settings.block_size,
        cuda=deployment.device != "cpu",
        num_threads=deployment.shape(group).num_threads,
        max_batch_size=settings.max_batch_size,
        kv_dtype=settings.kv_dtype,
    )
    return runner, RealStepper(runner)


def check_embedded(spec: Spec, config: ModelConfig) -> None:
    """Refuse the options and architectures that the embedded engine lacks. Reads no file."""
    cuda = spec.device != "cpu"
    check_architecture(config)
    _check_weights(spec.weights or "bf16", cuda=cuda)
    if spec.speculation:
        raise BadInput(
            f"the embedded engine has no --speculation {spec.speculation}: "
            "leave it out, or on GPUs choose another --backend"
        )
    if spec.host_cache_gb:
        raise BadInput(
            "the embedded engine has no --host-cache-gb: give it more --kv-blocks instead, "
            "or on GPUs choose another --backend"
        )
    _check_kv_dtype(spec.kv_dtype)


def check_supported(folder: Path, weights: Weights, *, cuda: bool) -> None:
    """Refuse what `load_runner` would refuse, reading only the config and the files' headers."""
    _check_weights(weights, cuda=cuda)
    open_checkpoint(folder)


def kv_bytes_per_token(config: ModelConfig, *, cuda: bool, kv_dtype: KvDtype | None = None) -> int:
    """bf16 on a GPU. On a CPU, fp32 unless `kv_dtype` asks for bf16."""
    return config.kv_values_per_token * (2 if cuda or kv_dtype else 4)


def load_runner(
    folder: Path,
    *,
    weights: Weights,
    num_blocks: int,
    block_size: int,
    cuda: bool = False,
    num_threads: int = 1,
    max_batch_size: int = 8,
    kv_dtype: KvDtype | None = None,
) -> Runner:
    """A runner that has run once. On a CPU, `bf16` weights means the checkpoint's own type.

    On a GPU, batches of decodes up to `max_batch_size` get CUDA graphs. Larger ones still run.
    """
    _check_weights(weights, cuda=cuda)
    _check_kv_dtype(kv_dtype)
    checkpoint = open_checkpoint(folder)
    runner: Runner
    if cuda:
        runner = _gpu_runner(checkpoint, num_blocks, block_size, max_batch_size)
    else:
        from splitserve.engine.cpu.runner import CpuRunner

        runner = CpuRunner(
            checkpoint,
            num_blocks,
            block_size,
            int8=weights == "int8",
            bf16_kv=kv_dtype == "bf16",
            num_threads=num_threads,
        )
    runner.run([Chunk([0, 0], 0, [0, 0], Sampling())])
    return runner


def _check_weights(weights: Weights, *, cuda: bool) -> None:
    offered = ("bf16",) if cuda else ("bf16", "int8")
    if weights not in offered:
        raise BadInput(
            f"the embedded engine has no {weights} weights on {'a GPU' if cuda else 'a CPU'}: "
            f"use --weights {' or '.join(offered)}"
        )


def _check_kv_dtype(kv_dtype: KvDtype | None) -> None:
    if kv_dtype not in (None, "bf16"):
        raise BadInput(
            f"the embedded engine has no --kv-dtype {kv_dtype}: use bf16, or leave it out"
        )


def _gpu_runner(
    checkpoint: Checkpoint, num_blocks: int, block_size: int, max_batch_size: int
) -> Runner:
    import torch

    if not torch.cuda.is_available():
        raise BadInput(f"torch {torch.__version__} sees no CUDA device; use --device cpu")
    from splitserve.engine.gpu.runner import GpuRunner
    from splitserve.engine.model import load_model

    try:
        model = load_model(checkpoint, torch.device("cuda", 0), torch.bfloat16)
        torch.cuda.empty_cache()  # the pieces that were joined
        return GpuRunner(model, num_blocks, block_size, max_batch_size)
    except torch.OutOfMemoryError as error:
        raise BadInput(
            f"the weights and {num_blocks} KV blocks do not fit the GPU: lower --kv-blocks"
        ) from error
