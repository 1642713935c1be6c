"""NVIDIA's `dynamo.sglang` workers."""

from collections.abc import Mapping
from typing import Any

from deploy.backends import capacity
from deploy.backends.backend import DYNAMO_VERSION, Address
from deploy.backends.engine_flags import command_line, with_user_flags, worker_model_name
from deploy.backends.engine_keys import (
    BY_LAYOUT,
    NO_OTHER_PARALLELISM,
    NO_REUSE,
    set_with,
)
from deploy.backends.nvidia import (
    POD_KV_EVENTS_PORT,
    TORCH_STORE_PORT,
    NvidiaBackend,
    disaggregation_mode,
    draft_model,
    endpoint,
    handoff_timeout_s,
    hands_off_over_rack,
    has_fp8_kv,
    kv_events_endpoint,
    low_latency_tokens,
    runtime_image,
)
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.engines import SGLANG_CACHED_STATES
from splitserve.config.layout import Layout, Role
from splitserve.config.spec import Device, Spec
from splitserve.errors import BadInput

# Under attention-dp SGLang takes the rendezvous port and the six after it.
_NUM_ATTENTION_DP_PORTS = 7
# SGLang refuses a prompt within 6 tokens of its context length, and silently cuts an answer that
# would end within 2. So it gets more than the router allows, even past the model's own length.
_SPARE_TOKENS = 8
_SM100 = ("b200", "b300", "gb200", "gb300")
_DEEPEP_MODES = {Role.PREFILL: "normal", Role.DECODE: "low_latency", Role.AGGREGATED: "auto"}
_EXPERT_GEMMS = {
    "cutedsl": "flashinfer_cutedsl",
    "deepgemm": "deep_gemm",
    "cutlass": "flashinfer_mxfp4",  # which is chosen only for those weights
}

_FIXED = {
    **dict.fromkeys(("model", "model_path"), set_with("--checkpoint")),
    "served_model_name": set_with("--served-model-name"),
    "endpoint": set_with("--namespace"),
    "disaggregation_mode": BY_LAYOUT,
    **dict.fromkeys(("tp_size", "tensor_parallel_size"), BY_LAYOUT),
    **dict.fromkeys(("pp_size", "pipeline_parallel_size"), NO_OTHER_PARALLELISM),
    "max_running_requests": set_with("--max-batch-size"),
    **dict.fromkeys(("chunked_prefill_size", "max_prefill_tokens"), set_with("--max-num-tokens")),
    "context_length": set_with("--max-seq-len"),
    "page_size": set_with("--block-size"),
    "stream_interval": set_with("--stream-interval"),
}


class Sglang(NvidiaBackend):
    name = "sglang"
    title = "SGLang"
    image = runtime_image("sglang")
    framework = "sglang"
    module = "sglang"
    packages = {"ai-dynamo": DYNAMO_VERSION, "sglang": "0.5.21"}  # noqa: RUF012
    whole_memory_key = "mem_fraction_static"
    capacity_keys = capacity.SGLANG
    state_dtype_key = "mamba_ssm_dtype"
    with_keys = staticmethod(with_user_flags)

    def check_spec(self, spec: Spec) -> None:
        if (spec.host_cache_gb or 0) % 1:
            raise BadInput(f"--host-cache-gb {spec.host_cache_gb:g}: SGLang takes whole gigabytes")
        super().check_spec(spec)

    def reuses_prefixes(self, engine_keys: Mapping[str, Any]) -> bool | None:
        given = with_user_flags({}, engine_keys, {}).get("disable_radix_cache")
        return None if given is None else not given

    def arguments(
        self, deployment: Deployment, group: WorkerGroup, config_dir: str, address: Address | None
    ) -> list[str]:
        fixed = _FIXED | (capacity.SGLANG if group.costs else {})
        fixed |= dict.fromkeys(_speculation(deployment, group), set_with("--speculation"))
        if deployment.benchmark and not any(g.engine.prefix_caching for g in deployment.groups):
            fixed["disable_radix_cache"] = NO_REUSE
        planned = _planned(deployment, group) | _listening(group, address)
        planned["disable_radix_cache"] = not self._has_cache(deployment, group)
        if not planned["disable_radix_cache"]:
            planned |= _prefix_cache(deployment, group)
        if self._sends_kv_events(deployment, group):
            planned["kv_events_config"] = {"publisher": "zmq", "endpoint": _events(group, address)}
        settings = with_user_flags(planned, group.engine.extra, fixed)
        return ["-m", "dynamo.sglang", *command_line(settings, negates=False)]

    def environment(
        self, deployment: Deployment, group: WorkerGroup, address: Address | None
    ) -> dict[str, str]:
        environment = super().environment(deployment, group, address)
        environment["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
        if address:
            environment["SGLANG_HOST_IP"] = address.host
        if deployment.layout.prefill:
            for wait in ("BOOTSTRAP", "WAITING"):
                timeout_s = handoff_timeout_s(deployment)
                environment[f"SGLANG_DISAGGREGATION_{wait}_TIMEOUT"] = str(timeout_s)
        if hands_off_over_rack(deployment):
            environment["SGLANG_MOONCAKE_CUSTOM_MEM_POOL"] = "True"  # it serves NIXL as well
        if num_tokens := _dispatched_tokens(group):
            environment["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(num_tokens)
        if group.engine.experts.gemm == "cutedsl":
            environment["SGLANG_MOE_NVFP4_DISPATCH"] = "1"  # tokens leave in 4 bits, as planned
            if group.engine.num_drafts:  # the prediction layer's experts are not in nvfp4
                environment["SGLANG_NVFP4_CKPT_FP8_NEXTN_MOE"] = "1"
        return environment

    def defaults(self, device: Device) -> dict[str, str]:
        return super().defaults(device) | {
            # As with the other engines, the temperature does not enter a log-probability.
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "1",
            "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",  # or a crashed worker lingers for a minute
        }

    def num_ports(self, deployment: Deployment, group: WorkerGroup) -> int:
        """Those for the rendezvous, and then a port for each rank's KV events."""
        num_for_events = group.pool.attention_dp * self._sends_kv_events(deployment, group)
        return _num_rendezvous_ports(group) + num_for_events

    def open_ports(self, layout: Layout) -> list[str]:
        return [f"each SGLang worker {TORCH_STORE_PORT}"]


def _planned(deployment: Deployment, group: WorkerGroup) -> dict[str, Any]:
    engine, pool = group.rank_engine, group.pool
    settings: dict[str, Any] = {
        "model_path": deployment.checkpoint,
        "served_model_name": worker_model_name(deployment),
        "endpoint": endpoint(deployment, group),
        "tp_size": pool.devices_per_worker,  # it counts the GPUs, however they share
        "context_length": engine.max_seq_len + _SPARE_TOKENS + engine.num_drafts,
        "page_size": engine.block_size,
        "stream_interval": engine.stream_interval,
        "kv_cache_dtype": "fp8_e4m3" if has_fp8_kv(deployment, group) else "auto",
    }
    if engine.weights_share is not None and engine.kv_share is not None:
        # Of the whole GPU. Unlike vLLM's share, it leaves out the activations.
        settings["mem_fraction_static"] = round(engine.weights_share + engine.kv_share, 4)
    if engine.kv_dtype == "bf16" and deployment.weights != "bf16":
        settings["kv_cache_dtype"] = "bf16"  # `auto` would follow a quantised checkpoint
    is_plain = group.costs and not (deployment.has_sliding_window or "latent" in deployment.traits)
    if engine.num_drafts and is_plain and deployment.device_of(group) in _SM100:
        # Its usual choice. Given drafts and a page size it takes a slower one, or pages of one.
        settings["attention_backend"] = "trtllm_mha"
    if pool.ep > 1:
        settings["ep_size"] = pool.ep
    if pool.attention_dp > 1:
        settings |= {"enable_dp_attention": True, "dp_size": pool.attention_dp}
        # Or it slices the dense layers and the output head over all ranks, which we do not plan.
        settings |= {"moe_dense_tp_size": 1, "enable_dp_lm_head": True}
    if deployment.layout.prefill:
        settings["disaggregation_mode"] = disaggregation_mode(deployment, group)
        settings["disaggregation_transfer_backend"] = "nixl"
    return settings | _batch_limits(group) | _experts(group) | _speculation(deployment, group)


def _prefix_cache(deployment: Deployment, group: WorkerGroup) -> dict[str, Any]:
    engine, settings = group.engine, dict[str, Any]()
    if "state" in deployment.traits and group.costs:
        # Or nearly half of the memory goes to states, and their number limits the batch.
        batch = _batch_limits(group)["max_running_requests"]
        settings["max_mamba_cache_size"] = SGLANG_CACHED_STATES * batch
        settings["mamba_radix_cache_strategy"] = "extra_buffer"
        settings["mamba_track_interval"] = engine.state_interval
    if engine.host_cache_gb:
        settings["enable_hierarchical_cache"] = True
        if "compressed" in deployment.traits and group.costs:  # for which it takes no size
            settings["hicache_ratio"] = round(engine.host_blocks / engine.num_blocks, 3)
        else:
            settings["hicache_size"] = int(engine.host_cache_gb)
    return settings


def _experts(group: WorkerGroup) -> dict[str, str]:
    experts = group.engine.experts
    settings: dict[str, str] = {}
    _dispatched_tokens(group)  # refuses a batch that is too large
    if experts.exchange == "deepep":
        settings |= {"moe_a2a_backend": "deepep", "deepep_mode": _DEEPEP_MODES[group.pool.role]}
    if experts.gemm:
        settings["moe_runner_backend"] = _EXPERT_GEMMS[experts.gemm]
    if experts.gemm == "cutedsl":
        settings["quantization"] = "modelopt_fp4"  # it checks this before it reads the checkpoint
        if group.engine.num_drafts:
            settings["speculative_moe_runner_backend"] = "deep_gemm"
            settings["speculative_moe_a2a_backend"] = "deepep"
    return settings


def _dispatched_tokens(group: WorkerGroup) -> int | None:
    """Rounded up as CUDA graphs are, which also gives DeepEP the multiple of 4 that it needs."""
    padded_batch = -(-group.rank_engine.max_batch_size // 8) * 8
    return low_latency_tokens(
        group, padded_batch * (1 + group.engine.num_drafts), "--max-batch-size"
    )


def _batch_limits(group: WorkerGroup) -> dict[str, int]:
    engine, pool = group.rank_engine, group.pool
    if engine.engine_chooses_limits:
        return {}
    # A chunk is whole pages. SGLang itself divides the chunk and the batch among the ranks.
    pages = max(1, engine.max_num_tokens // engine.block_size)
    limits = {
        "max_running_requests": engine.max_batch_size * pool.attention_dp,
        "chunked_prefill_size": pages * engine.block_size * pool.attention_dp,
        "max_prefill_tokens": pages * engine.block_size,
    }
    if pool.role is not Role.PREFILL:
        limits["cuda_graph_max_bs_decode"] = engine.max_batch_size
    return limits


def _speculation(deployment: Deployment, group: WorkerGroup) -> dict[str, Any]:
    if not group.engine.num_drafts:
        return {}
    method = {"speculative_algorithm": "EAGLE"}  # with no draft model, the checkpoint's MTP layer
    if group.engine.draft_method == "eagle":
        method["speculative_algorithm"] = "EAGLE3"
        method["speculative_draft_model_path"] = draft_model(deployment)
    return {
        **method,
        "speculative_num_steps": group.engine.num_drafts,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": group.engine.num_drafts + 1,
    }


def _num_rendezvous_ports(group: WorkerGroup) -> int:
    return _NUM_ATTENTION_DP_PORTS if group.pool.attention_dp > 1 else 0


def _events(group: WorkerGroup, address: Address | None) -> str:
    """Unless the endpoint is a wildcard, Dynamo looks for it at SGLANG_HOST_IP."""
    if address is None:
        return f"tcp://0.0.0.0:{POD_KV_EVENTS_PORT}"
    return kv_events_endpoint(address.host, address.first_port + _num_rendezvous_ports(group))


def _listening(group: WorkerGroup, address: Address | None) -> dict[str, Any]:
    """`host` is where a prefill worker awaits decode workers; Dynamo picks that port."""
    if address is None:
        return {"host": "0.0.0.0"}
    if group.pool.attention_dp == 1:
        return {"host": address.host}
    return {"host": address.host, "dist_init_addr": f"{address.host}:{address.first_port}"}
