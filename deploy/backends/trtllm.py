"""NVIDIA's `dynamo.trtllm` workers, which read TensorRT-LLM's settings from a YAML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from deploy.backends import capacity
from deploy.backends.backend import DYNAMO_VERSION, Address, has_mixed_caches
from deploy.backends.engine_keys import (
    BY_LAYOUT,
    NO_OTHER_PARALLELISM,
    NO_REUSE,
    set_with,
    table_of,
    with_user_keys,
)
from deploy.backends.nvidia import (
    NvidiaBackend,
    disaggregation_mode,
    draft_model,
    endpoint,
    flag_words,
    handoff_timeout_s,
    has_fp8_kv,
    runtime_image,
)
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.engines import ENGINES
from splitserve.config.layout import Layout, Role
from splitserve.config.quantization import read_quantization
from splitserve.config.spec import Device
from splitserve.config.worker_shape import RACK_DEVICES
from splitserve.errors import BadInput

_MANAGER_V2 = "use_kv_cache_manager_v2"
_EXPERT_GEMMS = {
    "cutlass": "CUTLASS",
    "trtllm_gen": "TRTLLM",
    "cutedsl": "CUTEDSL",
    "deepgemm": "DEEPGEMM",
}

# Engine keys that the plan and the router rely on, each with what to do instead.
_FIXED = {
    "model": set_with("--checkpoint"),
    "backend": "Dynamo runs only TensorRT-LLM's PyTorch backend",
    "tensor_parallel_size": BY_LAYOUT,
    "pipeline_parallel_size": NO_OTHER_PARALLELISM,
    "context_parallel_size": NO_OTHER_PARALLELISM,
    "max_batch_size": set_with("--max-batch-size"),
    "max_num_tokens": set_with("--max-num-tokens"),
    "max_seq_len": set_with("--max-seq-len"),
    "stream_interval": set_with("--stream-interval"),
    "guided_decoding_backend": "response_format and tool_choice are sent in XGrammar's formats",
    "kv_cache_config.free_gpu_memory_fraction": set_with("--kv-fraction"),
    "kv_cache_config.tokens_per_block": set_with("--block-size"),
}


class Trtllm(NvidiaBackend):
    name = "trtllm"
    title = "TensorRT-LLM"
    image = runtime_image("tensorrtllm")
    framework = "trtllm"
    module = "tensorrt_llm"
    packages = {"ai-dynamo": DYNAMO_VERSION, "tensorrt-llm": "1.3.0rc29"}  # noqa: RUF012
    # The engine spawns its ranks by MPI, which fails if it finds itself inside a Slurm step.
    unset_prefixes = ("SLURM_", "PMI_", "PMIX_")
    kept_variables = ("PMIX_HOSTNAME",)  # the cure for long host names under Open MPI 5
    capacity_keys = capacity.TRTLLM
    state_dtype_key = "kv_cache_config.mamba_ssm_cache_dtype"
    with_keys = staticmethod(with_user_keys)

    def shares_virtual_memory(
        self, engine_keys: Mapping[str, Any], *, is_planned: bool, has_mixed_caches: bool
    ) -> bool:
        ours = has_mixed_caches if is_planned else "auto"
        return table_of(engine_keys, "kv_cache_config").get(_MANAGER_V2, ours) is not False

    def check_config(self, deployment: Deployment, folder: Path) -> None:
        super().check_config(deployment, folder)
        wants_bf16 = (
            group.costs and not has_fp8_kv(deployment, group) for group in deployment.groups
        )
        if any(wants_bf16) and read_quantization(folder).has_fp8_kv:
            raise BadInput(
                f"checkpoint {deployment.checkpoint} asks for an fp8 KV cache, which TensorRT-LLM "
                "cannot be told to ignore: pass --kv-dtype fp8"
            )

    def reuses_prefixes(self, engine_keys: Mapping[str, Any]) -> bool | None:
        given = table_of(engine_keys, "kv_cache_config").get("enable_block_reuse")
        return None if given is None else bool(given)

    def arguments(
        self, deployment: Deployment, group: WorkerGroup, config_dir: str, address: Address | None
    ) -> list[str]:
        options = {
            "--model-path": deployment.checkpoint,
            "--served-model-name": deployment.model,
            "--disaggregation-mode": disaggregation_mode(deployment, group),
            "--endpoint": endpoint(deployment, group),
            "--kv-block-size": str(group.engine.block_size),
            "--extra-engine-args": f"{config_dir}/{engine_file_name(group)}",
        }
        words = [word for option in options.items() for word in flag_words(*option)]
        if self._sends_kv_events(deployment, group):
            words.append("--publish-kv-events")
        return ["-m", "dynamo.trtllm", *words]

    def defaults(self, device: Device) -> dict[str, str]:
        return super().defaults(device) | {"TRTLLM_NO_USAGE_STATS": "1"}

    def config_files(self, deployment: Deployment, group: WorkerGroup) -> dict[str, str]:
        return {engine_file_name(group): engine_yaml(deployment, group)}

    def open_ports(self, layout: Layout) -> list[str]:
        if not layout.prefill:
            return []
        return [
            "each TensorRT-LLM worker of a split opens random ports on this machine's routable "
            "address to arrange KV transfers, and has no setting for that address"
        ]


def engine_file_name(group: WorkerGroup) -> str:
    return f"{group.pool.role}-{group.pool.suffix or 'tp1'}.yaml"


def engine_yaml(deployment: Deployment, group: WorkerGroup) -> str:
    return yaml.safe_dump(engine_config(deployment, group), sort_keys=False)


def engine_config(deployment: Deployment, group: WorkerGroup) -> dict[str, Any]:
    block_size, extra = group.engine.block_size, group.engine.extra
    if block_size < 2 or block_size & (block_size - 1):
        raise BadInput(f"--block-size {block_size}: TensorRT-LLM needs a power of two, such as 32")
    config = with_user_keys(_planned(deployment, group), extra, _fixed_keys(deployment, group))
    if "batch_sizes" in table_of(extra, "cuda_graph_config"):
        # TensorRT-LLM refuses a list of sizes beside a maximum that is not the list's own.
        config["cuda_graph_config"] = {"enable_padding": True} | extra["cuda_graph_config"]
    return config


def _planned(deployment: Deployment, group: WorkerGroup) -> dict[str, Any]:
    engine, pool = group.rank_engine, group.pool  # under attention-dp it takes one rank's counts
    prefills, batch = pool.role is Role.PREFILL, engine.max_batch_size
    graphs = {"enable_padding": True, "max_batch_size": batch}
    config: dict[str, Any] = {
        "backend": "pytorch",
        "tensor_parallel_size": pool.devices_per_worker,  # it counts the GPUs, however they share
        "pipeline_parallel_size": 1,
        "context_parallel_size": 1,
        "max_batch_size": batch,
        "max_num_tokens": engine.max_num_tokens,
        "max_seq_len": engine.max_seq_len,
        "enable_chunked_prefill": True,
        "disable_overlap_scheduler": prefills,
        "stream_interval": engine.stream_interval,
        "enable_iter_perf_stats": False,  # a cost in every step, which Dynamo's operator turns on
        "cuda_graph_config": None if prefills else graphs,  # these graphs are of decode steps
        "kv_cache_config": {
            "dtype": "fp8" if has_fp8_kv(deployment, group) else "auto",
            "free_gpu_memory_fraction": engine.kv_fraction,
            "tokens_per_block": engine.block_size,
            "enable_block_reuse": engine.prefix_caching,
        },
        # Dynamo's default reserves each request's longest answer, and so runs far fewer at once.
        "scheduler_config": {
            "capacity_scheduler_policy": "GUARANTEED_NO_EVICT" if prefills else "MAX_UTILIZATION"
        },
    }
    if engine.engine_chooses_limits:
        del config["max_batch_size"], config["max_num_tokens"], graphs["max_batch_size"]
    if group.costs:
        # V2's hand-off is a hundred times slower wherever its memory cannot be shared, and it pins
        # a host copy of the pool. But only V2 gives each kind of layer the pool that we plan.
        is_mixed = has_mixed_caches(deployment.has_sliding_window, deployment.traits)
        config["kv_cache_config"][_MANAGER_V2] = is_mixed
    if "state" in deployment.traits and engine.prefix_caching and group.costs:
        # Without saved states it turns reuse off.
        saving = {"periodic_snapshot_interval": engine.state_interval}
        config["kv_cache_config"]["mamba_state_config"] = saving
    if "block-sparse" in deployment.traits:  # which it does not take from the checkpoint
        config["sparse_attention_config"] = {"algorithm": "minimax_m3"}
    if pool.ep > 1:
        config["moe_expert_parallel_size"], config["moe_tensor_parallel_size"] = pool.ep, 1
        config["enable_attention_dp"] = pool.attention_dp > 1
    if engine.experts.gemm:
        config["moe_config"] = {"backend": _EXPERT_GEMMS[engine.experts.gemm]}
    if ENGINES["trtllm"].has_grammars(engine):
        config["guided_decoding_backend"] = "xgrammar"
    if engine.num_drafts:
        drafts = {"decoding_type": "MTP", "max_draft_len": engine.num_drafts}
        if engine.draft_method == "eagle":
            drafts |= {"decoding_type": "Eagle3", "speculative_model": draft_model(deployment)}
        config["speculative_config"] = drafts
    if engine.host_cache_gb:
        config["kv_cache_config"]["host_cache_size"] = round(1e9 * engine.host_cache_gb)  # a GPU's
    if deployment.layout.prefill:
        config["cache_transceiver_config"] = _transceiver(deployment)
    return config


def _transceiver(deployment: Deployment) -> dict[str, Any]:
    config = {
        "backend": "NIXL",
        # It copies from pool to pool. The C++ one would allocate two buffers of the size below.
        "transceiver_runtime": "PYTHON",
        # This also caps the prompt tokens on their way to a rank, so it holds several prompts.
        "max_tokens_in_buffer": max(4 * deployment.max_seq_len, 8192),
        "kv_transfer_timeout_ms": 1000 * handoff_timeout_s(deployment),
    }
    prefill, decode = map(deployment.shape, deployment.groups)
    if prefill.tp != decode.tp and {prefill.device, decode.device} <= {*RACK_DEVICES}:
        # Regrouped KV heads cross in tiny pieces unless they are gathered first (PR 16832). The
        # buffer is fabric memory, which other GPUs cannot share (PR 17241).
        config["kv_cache_bounce_size_mb"] = 512
    return config


def _fixed_keys(deployment: Deployment, group: WorkerGroup) -> dict[str, str]:
    engine = group.rank_engine
    fixed = _FIXED | (capacity.TRTLLM if group.costs else {})
    if engine.num_drafts:
        for key in (
            "decoding_type",
            "max_draft_len",
            "num_nextn_predict_layers",
            "speculative_model",
        ):
            fixed[f"speculative_config.{key}"] = set_with("--speculation")
    if engine.max_num_tokens < engine.max_seq_len:
        fixed["enable_chunked_prefill"] = (
            "the longest prompt would not fit in a step; raise --max-num-tokens to "
            f"{engine.max_seq_len * group.pool.attention_dp} first"
        )
    if deployment.benchmark and not engine.prefix_caching:
        fixed["kv_cache_config.enable_block_reuse"] = NO_REUSE
    return fixed
