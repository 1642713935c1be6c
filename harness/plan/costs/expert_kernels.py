"""How each engine is told to run a model's experts. The plan prices what this chooses.

The choices follow NVIDIA's recipes, which `tests/deploy/recipes.toml` holds them against.
"""

from harness.plan.costs.gpus import GPUS
from harness.plan.costs.layers.experts import Experts
from harness.plan.costs.layers.layer import block_fault
from splitserve.config.deployment import ExpertKernels
from splitserve.config.engines import Kernels
from splitserve.config.layout import Role
from splitserve.config.model_config import ModelConfig
from splitserve.config.worker_shape import RACK_DEVICES, WorkerShape

_DEEPEP_WIDTHS = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)  # what it is compiled for
# SGLang writes these for each family of models by itself.
_SGLANG_DEEPEP = {
    *("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe"),
    *("qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text"),
}
_SGLANG_ATTENTION_DP = {*_SGLANG_DEEPEP, "gpt_oss"}


def choose_expert_kernels(
    engine: Kernels, config: ModelConfig, experts: Experts, worker: WorkerShape, role: Role
) -> ExpertKernels:
    if engine == "trtllm":
        return _for_trtllm(experts, worker, role)
    if engine == "vllm":
        return _for_vllm(experts, worker, role)
    return _for_sglang(config, experts, worker, role)


def sglang_fault(config: ModelConfig, experts: Experts, worker: WorkerShape) -> str | None:
    """Why SGLang cannot spread these experts over the worker, whatever its role."""
    if worker.attention_dp > 1 and config.model_type not in _SGLANG_ATTENTION_DP:
        return f"needs attention-dp, which SGLang lacks for {config.architecture}"
    if experts.weights == "mxfp4" and worker.ep > 1 and GPUS[worker.device].sm < 90:
        return "makes SGLang widen the mxfp4 experts to 16 bits"
    gathers = _for_sglang(config, experts, worker, Role.PREFILL).exchange == "gather"
    if gathers and experts.shared and experts.is_block_fp8:  # it then slices the shared expert
        return block_fault("the shared expert's", experts.shared.inner_width, worker.num_devices)
    return None


def _for_trtllm(experts: Experts, worker: WorkerShape, role: Role) -> ExpertKernels:
    """It finds its own all-to-all. On Blackwell its own GEMM for nvfp4 is the slower CUTLASS."""
    gpu, has_ranks = GPUS[worker.device], worker.attention_dp > 1
    chosen = ExpertKernels()
    if has_ranks:
        chosen = ExpertKernels(exchange="all_to_all" if gpu.nvlink_gb_per_s else "gather")
    if gpu.sm != 100 or experts.weights == "mxfp4":
        return chosen
    is_wide = has_ranks and worker.device in RACK_DEVICES
    if is_wide and experts.weights == "nvfp4" and role is Role.DECODE:
        return ExpertKernels(chosen.exchange, "cutedsl")
    if is_wide and experts.is_block_fp8 and role is not Role.AGGREGATED:
        return ExpertKernels(chosen.exchange, "deepgemm")
    is_narrow = experts.weights == "nvfp4" or experts.is_block_fp8
    return ExpertKernels(chosen.exchange, "trtllm_gen" if is_narrow else "cutlass")


def _for_vllm(experts: Experts, worker: WorkerShape, role: Role) -> ExpertKernels:
    """It finds its own GEMM. DeepEP has one mode for prefill and one for decode, and no mixture."""
    if worker.attention_dp == 1:
        return ExpertKernels()
    if worker.num_machines > 1 and worker.device in RACK_DEVICES:
        if experts.is_block_fp8 or experts.weights in ("nvfp4", "bf16"):
            return ExpertKernels("all_to_all")
    elif _suits_deepep(experts, worker) and role is not Role.AGGREGATED and experts.is_block_fp8:
        return ExpertKernels("deepep")
    return ExpertKernels("gather")


def _for_sglang(
    config: ModelConfig, experts: Experts, worker: WorkerShape, role: Role
) -> ExpertKernels:
    # Once the experts are spread, its own choice for mxfp4 on Hopper widens them to 16 bits.
    widens = experts.weights == "mxfp4" and worker.ep > 1 and GPUS[worker.device].sm == 90
    if worker.attention_dp == 1:
        return ExpertKernels(gemm="cutlass" if widens else None)
    is_compressed = (config.quantization_config or {}).get("quant_method") == "compressed-tensors"
    if _suits_deepep(experts, worker) and config.model_type in _SGLANG_DEEPEP and not is_compressed:
        if experts.is_block_fp8 or experts.weights == "bf16":
            return ExpertKernels("deepep", "deepgemm")
        # This GEMM takes only the low-latency mode's small steps.
        if experts.weights == "nvfp4" and role is Role.DECODE and GPUS[worker.device].sm == 100:
            return ExpertKernels("deepep", "cutedsl")
    return ExpertKernels("gather", "cutlass" if widens else None)


def _suits_deepep(experts: Experts, worker: WorkerShape) -> bool:
    """Within one machine the recipes gather, which moves little more and needs no NVSHMEM."""
    is_supported = GPUS[worker.device].sm in (90, 100) and experts.width in _DEEPEP_WIDTHS
    return is_supported and worker.num_machines > 1
