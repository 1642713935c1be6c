"""How each engine is told to run experts, and the GPU memory that it needs to be left free.

The plan prices these choices, and the deployment writes them. They follow the engines' own rules
and NVIDIA's recipes, which `tests/deploy/recipes.toml` holds them against.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from harness.plan.costs.gpus import GPUS
from harness.plan.costs.layers.experts import Experts
from harness.plan.costs.layers.layer import block_fault
from harness.plan.costs.token_budget import BatchLimits
from splitserve.config.deployment import ExpertKernels
from splitserve.config.engines import Kernels
from splitserve.config.layout import Role
from splitserve.config.model_config import ModelConfig
from splitserve.config.worker_shape import RACK_DEVICES, WorkerShape

_MIB = 2**20
_DEEPEP_WIDTHS = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)  # what it is compiled for
_ONE_SIDED_WEIGHTS = ("nvfp4", "mxfp4", "mxfp8", "bf16")  # whose inputs vLLM's all-to-all can send
# SGLang writes these for each family of models by itself.
_SGLANG_DEEPEP = {
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "kimi_k2"),
    *("glm4_moe", "glm_moe_dsa", "glm5_next_text", "minimax_m2", "minimax_m3"),
    *("qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text", "qwen3_next", "qwen3_5_moe_text"),
    *("mimo_v2_flash", "step3p5", "step3p7"),
}
_SGLANG_ATTENTION_DP = {*_SGLANG_DEEPEP, "gpt_oss", "kimi_linear", "llama4_text", "nemotron_h"}


@dataclass(frozen=True)
class EngineRules(ABC):
    """For one worker of one model."""

    config: ModelConfig
    experts: Experts | None
    worker: WorkerShape
    role: Role
    num_drafts: int

    def expert_kernels(self) -> ExpertKernels:
        return self._choose(self.experts) if self.experts else ExpertKernels()

    def fault(self) -> str | None:
        """Why the engine cannot spread the model over this worker."""
        return None

    def most_kv_fraction(self) -> float:
        """The recipes leave room for a step of prompts that is routed very unevenly."""
        return 0.6 if self._has_ranks and self.role is Role.PREFILL else 1.0

    def spare_bytes(self, limits: BatchLimits, working_bytes: float) -> float:
        """What the KV must leave free, beyond the `working_bytes` that we count for a step."""
        return 0.0

    def low_latency_tokens(self, limits: BatchLimits) -> float:
        """Those of one rank for which DeepEP's buffers are sized."""
        return limits.max_num_tokens / self.worker.attention_dp

    @abstractmethod
    def _choose(self, experts: Experts) -> ExpertKernels: ...

    def _suits_deepep(self, experts: Experts) -> bool:
        """Within one machine the recipes gather, which moves little more and needs no NVSHMEM."""
        is_supported = self._sm in (90, 100) and experts.width in _DEEPEP_WIDTHS
        return is_supported and self.worker.num_machines > 1

    @property
    def _has_ranks(self) -> bool:
        return self.worker.attention_dp > 1

    @property
    def _sm(self) -> int:
        return GPUS[self.worker.device].sm

    @property
    def _memory_bytes(self) -> float:
        return GPUS[self.worker.device].memory_gb * 1e9


class _Trtllm(EngineRules):
    def most_kv_fraction(self) -> float:
        """It measures one step and takes this share of the rest, with no other margin."""
        if self._has_ranks and self.role is Role.PREFILL:
            return 0.4 if self.expert_kernels().gemm == "deepgemm" else 0.6
        return 0.8 if self._has_ranks else 0.9 if self.experts else 1.0

    def _choose(self, experts: Experts) -> ExpertKernels:
        """It finds its own all-to-all. Its own GEMM for nvfp4 is the slower CUTLASS."""
        has_nvlink, chosen = GPUS[self.worker.device].nvlink_gb_per_s, ExpertKernels()
        if self._has_ranks:
            chosen = ExpertKernels("all_to_all" if has_nvlink else "gather")
        if self._sm != 100 or experts.weights == "mxfp4":
            return chosen
        is_wide = self._has_ranks and self.worker.device in RACK_DEVICES
        if is_wide and experts.weights == "nvfp4" and self.role is Role.DECODE:
            return ExpertKernels(chosen.exchange, "cutedsl")
        if is_wide and experts.is_block_fp8 and self.role is not Role.AGGREGATED:
            return ExpertKernels(chosen.exchange, "deepgemm")
        is_narrow = experts.weights == "nvfp4" or experts.is_block_fp8
        return ExpertKernels(chosen.exchange, "trtllm_gen" if is_narrow else "cutlass")


class _Vllm(EngineRules):
    def spare_bytes(self, limits: BatchLimits, working_bytes: float) -> float:
        """It measures its steps and graphs within its share of the GPU, by default 92%.

        It does not start unless all of that is free once CUDA and NCCL have taken theirs.
        """
        return (1 - 0.92) * self._memory_bytes

    def _choose(self, experts: Experts) -> ExpertKernels:
        """It finds its own GEMM. Its DeepEP has a mode for prefill and one for decode, not both."""
        if not self._has_ranks:
            return ExpertKernels()
        if self.worker.num_machines > 1 and self.worker.device in RACK_DEVICES:
            can_send = experts.is_block_fp8 or experts.weights in _ONE_SIDED_WEIGHTS
            return ExpertKernels("all_to_all" if can_send else "gather")
        can_send = experts.is_block_fp8 and self.role is not Role.AGGREGATED
        return ExpertKernels("deepep" if can_send and self._suits_deepep(experts) else "gather")


class _Sglang(EngineRules):
    def fault(self) -> str | None:
        if not (experts := self.experts):
            return None
        if self._has_ranks and self.config.model_type not in _SGLANG_ATTENTION_DP:
            return f"needs attention-dp, which SGLang lacks for {self.config.architecture}"
        if experts.weights == "mxfp4" and self.worker.ep > 1 and self._sm < 90:
            return "makes SGLang widen the mxfp4 experts to 16 bits"
        slices_shared = self.expert_kernels().exchange == "gather"
        if slices_shared and experts.shared and experts.is_block_fp8:
            columns = experts.shared.inner_width
            return block_fault("the shared expert's", columns, self.worker.num_devices)
        return None

    def spare_bytes(self, limits: BatchLimits, working_bytes: float) -> float:
        """It measures nothing. This is the rule of its `memory_hook.py`, in 0.5.21.

        The rule counts every rank's tokens on each GPU, which DeepEP spares it.
        """
        ranks, exchange = self.worker.attention_dp, self.expert_kernels().exchange
        gathered = ranks if exchange == "gather" else 1
        budget, batch = (count / ranks for count in limits)
        tokens = batch * (1 + self.num_drafts) if self.role is Role.DECODE else budget
        mib = 512 + 1.5 * max(tokens * gathered, 2048) + 128 * self.worker.num_devices
        if self.role is not Role.PREFILL:  # CUDA graphs, which attention-dp pads
            mib += batch * (2 + self._has_ranks * gathered * (4.5 if batch > 300 else 3))
        if self.role is not Role.DECODE:
            mib += 1536
        if self._memory_bytes > 60 * 1024 * _MIB:
            mib = max(mib, 10 * 1024)
        return (mib + 2048 * (exchange == "deepep")) * _MIB - working_bytes

    def low_latency_tokens(self, limits: BatchLimits) -> float:
        return limits.max_batch_size / self.worker.attention_dp * (1 + self.num_drafts)

    def _choose(self, experts: Experts) -> ExpertKernels:
        # Once the experts are spread, its own choice for mxfp4 on Hopper widens them to 16 bits.
        widens = experts.weights == "mxfp4" and self.worker.ep > 1 and self._sm == 90
        method = (self.config.quantization_config or {}).get("quant_method")
        has_deepep = self.config.model_type in _SGLANG_DEEPEP and method != "compressed-tensors"
        if self._has_ranks and has_deepep and self._suits_deepep(experts):
            if experts.is_block_fp8 or experts.weights == "bf16":
                return ExpertKernels("deepep", "deepgemm")
            # This GEMM takes only the low-latency mode's small steps.
            if experts.weights == "nvfp4" and self.role is Role.DECODE and self._sm == 100:
                return ExpertKernels("deepep", "cutedsl")
        return ExpertKernels("gather" if self._has_ranks else None, "cutlass" if widens else None)


ENGINE_RULES: dict[Kernels, type[EngineRules]] = {
    "trtllm": _Trtllm,
    "vllm": _Vllm,
    "sglang": _Sglang,
}
