"""NVIDIA's `dynamo.vllm` workers, on GPUs or with a CPU build of vLLM."""

from collections.abc import Mapping
from pathlib import Path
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
    hands_off_over_rack,
    has_fp8_kv,
    kv_events_endpoint,
    low_latency_tokens,
    runtime_image,
)
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.layout import Layout, Role
from splitserve.config.spec import Device, Spec
from splitserve.errors import BadInput

_USUAL_LARGEST_GRAPH = 512  # tokens; larger steps run without a CUDA graph unless we say
_CPU_SPLIT = Path(__file__).with_name("vllm_cpu_split.py")

_FIXED = {
    "model": set_with("--checkpoint"),
    "served_model_name": set_with("--served-model-name"),
    "endpoint": set_with("--namespace"),
    "disaggregation_mode": BY_LAYOUT,
    "kv_transfer_config.kv_role": BY_LAYOUT,
    "tensor_parallel_size": BY_LAYOUT,
    "data_parallel_size": BY_LAYOUT,
    "pipeline_parallel_size": NO_OTHER_PARALLELISM,
    "prefill_context_parallel_size": NO_OTHER_PARALLELISM,
    "max_num_seqs": set_with("--max-batch-size"),
    "max_num_batched_tokens": set_with("--max-num-tokens"),
    "max_model_len": set_with("--max-seq-len"),
    "block_size": set_with("--block-size"),
    "stream_interval": set_with("--stream-interval"),
    "num_gpu_blocks_override": set_with("--kv-fraction, or on a CPU --kv-blocks"),
}


class Vllm(NvidiaBackend):
    name = "vllm"
    title = "vLLM"
    image = runtime_image("vllm")
    framework = "vllm"
    module = "vllm"
    packages = {"ai-dynamo": DYNAMO_VERSION, "vllm": "0.31.0"}  # noqa: RUF012
    whole_memory_key = "gpu_memory_utilization"
    usual_startup_s = 120.0
    # Dynamo finds it only for a NIXL connector that stands alone.
    pod_address_variable = "VLLM_NIXL_SIDE_CHANNEL_HOST"
    capacity_keys = capacity.VLLM
    state_dtype_key = "mamba_ssm_cache_dtype"
    with_keys = staticmethod(with_user_flags)

    def block_multiple(self, device: Device) -> int:
        return 32 if device == "cpu" else 16

    def check_spec(self, spec: Spec) -> None:
        if (spec.block_size or 0) % (multiple := self.block_multiple(spec.device)):
            raise BadInput(f"--block-size {spec.block_size}: vLLM needs a multiple of {multiple}")
        super().check_spec(spec)

    def _check_on_cpu(self, spec: Spec) -> None:
        if spec.kv_fraction:
            raise BadInput("--kv-fraction is of a GPU's memory: on a CPU, give --kv-blocks")
        if spec.host_cache_gb:
            raise BadInput("--host-cache-gb: on a CPU all of vLLM's KV is there: give --kv-blocks")
        if spec.weights not in (None, "bf16") or spec.kv_dtype == "fp8" or spec.speculation:
            raise BadInput(
                "on a CPU, vLLM is run with bf16 weights and KV, and without --speculation"
            )

    def layout_refusal(self, spec: Spec, layout: Layout) -> str | None:
        if spec.device == "cpu" and any(pool.ep > 1 for pool in layout.pools):
            return f"layout {layout}: on a CPU a suffix counts a worker's cores, so write tpN"
        return None

    def reuses_prefixes(self, engine_keys: Mapping[str, Any]) -> bool | None:
        given = with_user_flags({}, engine_keys, {}).get("enable_prefix_caching")
        return None if given is None else bool(given)

    def arguments(
        self, deployment: Deployment, group: WorkerGroup, config_dir: str, address: Address | None
    ) -> list[str]:
        fixed = _FIXED | (capacity.VLLM if group.costs else {})
        for key in _speculation(deployment, group):
            fixed[f"speculative_config.{key}"] = set_with("--speculation and --draft-model")
        if deployment.benchmark and not group.engine.prefix_caching:
            fixed["enable_prefix_caching"] = NO_REUSE
        planned = _planned(deployment, group)
        if self._sends_kv_events(deployment, group):
            port = address.first_port + group.pool.attention_dp if address else POD_KV_EVENTS_PORT
            planned["kv_events_config"] = {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                "endpoint": kv_events_endpoint("127.0.0.1", port),
            }
        settings = with_user_flags(planned, group.engine.extra, fixed)
        scripts = [f"{config_dir}/{name}" for name in self.config_files(deployment, group)]
        return [*(scripts or ["-m", "dynamo.vllm"]), *command_line(settings, negates=True)]

    def config_files(self, deployment: Deployment, group: WorkerGroup) -> dict[str, str]:
        if deployment.device != "cpu" or not deployment.layout.prefill:
            return {}
        return {_CPU_SPLIT.name: _CPU_SPLIT.read_text()}

    def environment(
        self, deployment: Deployment, group: WorkerGroup, address: Address | None
    ) -> dict[str, str]:
        environment = super().environment(deployment, group, address)
        if deployment.device == "cpu":
            # The process is pinned to its cores already, and vLLM would pin it to others.
            environment["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
            environment["OMP_NUM_THREADS"] = str(deployment.shape(group).num_threads)
            if with_user_flags({}, group.engine.extra, {}).get("enforce_eager", True):
                environment["TORCHDYNAMO_DISABLE"] = "1"  # or the sampler compiles, for minutes
        if "state" in deployment.traits and deployment.layout.prefill:
            environment["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"  # the only one that NIXL can move
        if "stretched context" in deployment.traits:  # it does not apply every factor by itself
            environment["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
        if num_tokens := _dispatched_tokens(group):  # DeepEP needs room for twice as many
            environment["NVSHMEM_QP_DEPTH"] = str(max(1024, 2 * (num_tokens + 1)))
        if address:
            environment["VLLM_HOST_IP"] = environment["VLLM_NIXL_SIDE_CHANNEL_HOST"] = address.host
            environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(address.first_port)
        return environment

    def defaults(self, device: Device) -> dict[str, str]:
        # On a CPU the model can run in the engine's own process, which saves starting a third.
        on_cpu = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} if device == "cpu" else {}
        return super().defaults(device) | {"VLLM_NO_USAGE_STATS": "1"} | on_cpu

    def num_ports(self, deployment: Deployment, group: WorkerGroup) -> int:
        """A side channel for each rank, and then a port for each rank's KV events."""
        return group.pool.attention_dp * (1 + self._sends_kv_events(deployment, group))

    def open_ports(self, layout: Layout) -> list[str]:
        if all(pool.attention_dp == 1 for pool in layout.pools):
            return []
        return [f"each vLLM worker with attention-dp {TORCH_STORE_PORT}"]


def _planned(deployment: Deployment, group: WorkerGroup) -> dict[str, Any]:
    engine = group.rank_engine  # under attention-dp, vLLM takes the counts of one rank
    settings: dict[str, Any] = {
        "model": deployment.checkpoint,
        "served_model_name": worker_model_name(deployment),
        "endpoint": endpoint(deployment, group),
        "disaggregation_mode": disaggregation_mode(deployment, group),
        "max_model_len": engine.max_seq_len,
        "block_size": engine.block_size,
        "stream_interval": engine.stream_interval,
        "enable_prefix_caching": engine.prefix_caching,
    }
    if "vision" in deployment.traits:  # only text is planned, so the tower gets no memory
        settings["language_model_only"] = True
    if not engine.engine_chooses_limits:
        settings["max_num_seqs"] = engine.max_batch_size
        settings["max_num_batched_tokens"] = engine.max_num_tokens
    settings |= _on_cpu(group) if deployment.device == "cpu" else _on_gpus(deployment, group)
    if connector := _connector(deployment, group):
        settings["kv_transfer_config"] = connector
    return settings


def _connector(deployment: Deployment, group: WorkerGroup) -> dict[str, Any] | None:
    """What moves KV: to other workers, to host memory, or both."""
    nixl = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_producer" if group.pool.role is Role.PREFILL else "kv_consumer",
        "kv_buffer_device": "cpu" if deployment.device == "cpu" else "cuda",
        # As our own workers do when the prefill worker dies under a read.
        "kv_load_failure_policy": "fail" if deployment.benchmark else "recompute",
    }
    if not group.engine.host_cache_gb:
        return nixl if deployment.layout.prefill else None
    host = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "cpu_bytes_to_use": round(1e9 * group.engine.host_cache_gb * group.pool.tp),  # a rank's
            "offload_prompt_only": False,  # the next turn repeats the answer
            "self_describing_kv_events": True,  # or Dynamo cannot index them
        },
    }
    if not deployment.layout.prefill:
        return host
    # The first that has tokens for a request loads them, and a hand-off has all.
    both = {"connectors": [nixl, host]}
    return nixl | {"kv_connector": "MultiConnector", "kv_connector_extra_config": both}


def _on_cpu(group: WorkerGroup) -> dict[str, Any]:
    return {
        "num_gpu_blocks_override": group.engine.num_blocks + 1,  # one is never handed out
        # Without a size vLLM claims nearly all of the machine's memory. The blocks override it.
        "kv_cache_memory_bytes": 2**28,
        "enforce_eager": True,  # compiling takes minutes, and needs a C++ compiler
    }


def _on_gpus(deployment: Deployment, group: WorkerGroup) -> dict[str, Any]:
    engine, pool = group.engine, group.pool
    settings: dict[str, Any] = {
        "tensor_parallel_size": pool.tp,
        "data_parallel_size": pool.attention_dp,
        "enable_expert_parallel": pool.ep > 1,
        "gpu_memory_utilization": _memory_utilization(group),
        # Which is e4m3. The kernels of sparse attention know it by no other name.
        "kv_cache_dtype": "fp8" if has_fp8_kv(deployment, group) else "auto",
    }
    if engine.engine_fits_context:
        settings["max_model_len"] = -1  # or it refuses to start unless the KV holds all of it
    if engine.experts.exchange == "all_to_all":
        settings["all2all_backend"] = "flashinfer_nvlink_one_sided"
    elif engine.experts.exchange == "deepep":
        mode = "low_latency" if _dispatched_tokens(group) else "high_throughput"
        settings["all2all_backend"] = f"deepep_{mode}"
    if hands_off_over_rack(deployment):
        settings["enable_cumem_allocator"] = True
    if engine.kv_dtype == "bf16" and deployment.weights != "bf16":
        settings["kv_cache_dtype"] = "bfloat16"  # `auto` would follow a quantised checkpoint
    largest_decode_step = group.rank_engine.max_batch_size * (1 + engine.num_drafts)
    has_decode_batch = pool.role is not Role.PREFILL and not engine.engine_chooses_limits
    if has_decode_batch and largest_decode_step > _USUAL_LARGEST_GRAPH:
        settings["max_cudagraph_capture_size"] = largest_decode_step
    if drafts := _speculation(deployment, group):
        settings["speculative_config"] = drafts
    return settings


def _speculation(deployment: Deployment, group: WorkerGroup) -> dict[str, Any]:
    if not group.engine.num_drafts:
        return {}
    count = {"num_speculative_tokens": group.engine.num_drafts}
    if group.engine.draft_method == "mtp":
        return {"method": "mtp", **count}
    return {"method": "eagle3", "model": draft_model(deployment), **count}


def _dispatched_tokens(group: WorkerGroup) -> int | None:
    return low_latency_tokens(group, group.rank_engine.max_num_tokens, "--max-num-tokens")


def _memory_utilization(group: WorkerGroup) -> float | None:
    """vLLM's share is of the whole GPU, and covers weights, activations and KV."""
    engine = group.engine
    if engine.kv_share is None:
        return None
    left_free = engine.kv_share * (1 - engine.kv_fraction) / engine.kv_fraction
    return round(1 - left_free, 4)
