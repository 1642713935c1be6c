"""The GPU memory that each engine needs to be left free, by its own accounting."""

from harness.plan.costs.token_budget import BatchLimits
from splitserve.config.deployment import ExpertKernels
from splitserve.config.engines import Kernels
from splitserve.config.layout import Role
from splitserve.config.worker_shape import WorkerShape

# vLLM measures its activations and graphs within its share of the GPU, and does not start unless
# all of that share is free once CUDA and NCCL have taken theirs. This is its default.
VLLM_SHARE = 0.92
_MIB = 2**20


def most_kv_fraction(
    engine: Kernels, worker: WorkerShape, role: Role, experts: ExpertKernels
) -> float:
    """For a model with experts, as in NVIDIA's recipes: a real step may route very unevenly.

    TensorRT-LLM has no other margin. It measures one step, and takes this share of the rest.
    """
    if worker.attention_dp > 1 and role is Role.PREFILL:
        return 0.4 if (engine, experts.gemm) == ("trtllm", "deepgemm") else 0.6
    if engine == "trtllm":
        return 0.8 if worker.attention_dp > 1 else 0.9
    return 1.0


def sglang_reserve_bytes(
    worker: WorkerShape,
    role: Role,
    limits: BatchLimits,
    num_drafts: int,
    experts: ExpertKernels,
    memory_bytes: float,
) -> float:
    """SGLang measures nothing. This is the rule of its `memory_hook.py`, in 0.5.21.

    The rule counts every rank's tokens on each GPU, which DeepEP spares it.
    """
    ranks = worker.attention_dp
    gathered = ranks if experts.exchange == "gather" else 1
    budget, batch = (count / ranks for count in limits)
    tokens = batch * (1 + num_drafts) if role is Role.DECODE else budget
    mib = 512 + 1.5 * max(tokens * gathered, 2048) + 128 * worker.num_devices
    if role is not Role.PREFILL:  # CUDA graphs, which attention-dp pads
        mib += batch * (2 + (ranks > 1) * gathered * (4.5 if batch > 300 else 3))
    if role is not Role.DECODE:
        mib += 1536
    if memory_bytes > 60 * 1024 * _MIB:
        mib = max(mib, 10 * 1024)
    return (mib + 2048 * (experts.exchange == "deepep")) * _MIB
