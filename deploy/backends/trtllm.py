"""The command, environment and engine YAML of NVIDIA's `dynamo.trtllm` workers."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.layout import Role
from splitserve.errors import BadInput
from splitserve.files import write_atomically

DYNAMO_VERSION = "1.6.1"
TRTLLM_VERSION = "1.3.0rc29"  # the one that this Dynamo pins
IMAGE = f"nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:{DYNAMO_VERSION}"

WORKER_ENVIRONMENT = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # the order of nvidia-smi, whose indices we pass on
    "PYTHONSAFEPATH": "1",  # `-P`, in a form that Python 3.10 ignores rather than refuses
    "TRTLLM_NO_USAGE_STATS": "1",
    # Without NVLink, UCX otherwise turns off CUDA-IPC reads and moves the KV over TCP.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
}

# How long prefill keeps KV that no decode worker has taken. A benchmark sheds nothing, so there
# a hand-off may wait behind a long queue.
_HANDOFF_TIMEOUT_MS = 60_000
_BENCHMARK_HANDOFF_TIMEOUT_MS = 600_000

# Engine keys that the plan and the router rely on, and where a user changes each.
_SET_ELSEWHERE = {
    "model": "--checkpoint",
    "tensor_parallel_size": "the layout, as in 2P+3Dtp2",
    "max_batch_size": "--max-batch-size",
    "max_num_tokens": "--max-num-tokens",
    "max_seq_len": "--max-seq-len",
    "stream_interval": "--stream-interval",
    "kv_cache_config.free_gpu_memory_fraction": "--kv-fraction",
    "kv_cache_config.tokens_per_block": "--block-size",
}


def worker_launch(
    deployment: Deployment, group: WorkerGroup, gpus: Sequence[str], config_dir: Path
) -> tuple[list[str], dict[str, str]]:
    """Write the engine YAML. Return a worker's command, and what to add to its environment."""
    config = config_dir.absolute() / engine_file_name(group)
    write_atomically(config, engine_yaml(deployment, group))
    python = os.path.expanduser(deployment.worker_python or sys.executable)
    environment = {name: os.environ.get(name, value) for name, value in WORKER_ENVIRONMENT.items()}
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    # As under Dynamo's operator: /health passes once the worker takes requests.
    environment["DYN_HEALTH_CHECK_ENABLED"] = "false"
    environment["DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS"] = '["generate"]'
    return [python, *worker_arguments(deployment, group, str(config))], environment


def worker_arguments(deployment: Deployment, group: WorkerGroup, config: str) -> list[str]:
    """What follows `python`. Discovery and the request plane come from the environment."""
    prefills = group.pool.role is Role.PREFILL
    # Beside prefill workers an aggregated one runs as decode, which prefills when asked to.
    mode = "prefill" if prefills else "decode" if deployment.layout.prefill else "agg"
    component = "prefill" if prefills else "backend"
    options = {
        "--model-path": deployment.checkpoint,
        "--served-model-name": deployment.model,
        "--disaggregation-mode": mode,
        # In full, because Dynamo's operator adds a suffix to a namespace that is given alone.
        "--endpoint": f"dyn://{deployment.network.worker_namespace}.{component}.generate",
        "--kv-block-size": str(group.engine.block_size),
        "--extra-engine-args": config,
    }
    arguments = ["-m", "dynamo.trtllm"]
    for flag, value in options.items():
        arguments += [f"{flag}={value}"] if value.startswith("-") else [flag, value]
    return arguments


def engine_file_name(group: WorkerGroup) -> str:
    return f"{group.pool.role}-tp{group.pool.tp}.yaml"


def engine_yaml(deployment: Deployment, group: WorkerGroup) -> str:
    return yaml.safe_dump(engine_config(deployment, group), sort_keys=False)


def engine_config(deployment: Deployment, group: WorkerGroup) -> dict[str, Any]:
    """The planned settings with the user's further keys, which may not contradict them."""
    block_size = group.engine.block_size
    if block_size < 2 or block_size & (block_size - 1):
        raise BadInput(f"--block-size {block_size}: TensorRT-LLM needs a power of two, such as 32")
    planned = _planned(deployment, group)
    extra = msgspec.to_builtins(group.engine.extra)
    config = _merged(planned, extra)
    if "batch_sizes" in _table(extra, "cuda_graph_config"):
        # TensorRT-LLM refuses a list of sizes beside a maximum that is not the list's own.
        config["cuda_graph_config"] = {"enable_padding": True} | extra["cuda_graph_config"]
    before, after = dict(flatten(planned)), dict(flatten(config))
    for key, reason in _fixed_keys(deployment, group).items():
        if after.get(key) != before.get(key):
            raise BadInput(f"engine key {key} cannot be {after.get(key, 'dropped')!r}: {reason}")
    return config


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value in nested tables, with its dotted key."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _planned(deployment: Deployment, group: WorkerGroup) -> dict[str, Any]:
    engine = group.engine
    prefills = group.pool.role is Role.PREFILL
    graphs = {"enable_padding": True, "max_batch_size": engine.max_batch_size}
    config: dict[str, Any] = {
        "backend": "pytorch",
        "tensor_parallel_size": group.pool.tp,
        "pipeline_parallel_size": 1,
        "context_parallel_size": 1,
        "max_batch_size": engine.max_batch_size,
        "max_num_tokens": engine.max_num_tokens,
        "max_seq_len": engine.max_seq_len,
        "enable_chunked_prefill": True,
        "disable_overlap_scheduler": prefills,
        "stream_interval": engine.stream_interval,
        "cuda_graph_config": None if prefills else graphs,  # graphs serve decode steps only
        "kv_cache_config": {
            "dtype": "fp8" if deployment.weights in ("nvfp4", "fp8") else "auto",
            "free_gpu_memory_fraction": engine.kv_fraction,
            "tokens_per_block": engine.block_size,
            "enable_block_reuse": False,
        },
        # Dynamo's default reserves each request's longest answer, and so runs far fewer at once.
        "scheduler_config": {
            "capacity_scheduler_policy": "GUARANTEED_NO_EVICT" if prefills else "MAX_UTILIZATION"
        },
    }
    if deployment.layout.prefill:
        config["cache_transceiver_config"] = {
            "backend": "NIXL",
            "max_tokens_in_buffer": deployment.max_seq_len,
            "kv_transfer_timeout_ms": (
                _BENCHMARK_HANDOFF_TIMEOUT_MS if deployment.benchmark else _HANDOFF_TIMEOUT_MS
            ),
        }
    return config


def _fixed_keys(deployment: Deployment, group: WorkerGroup) -> dict[str, str]:
    """The keys that a user's own may not change, each with the reason."""
    fixed = {key: f"set it with {place}" for key, place in _SET_ELSEWHERE.items()}
    fixed["backend"] = "Dynamo runs only TensorRT-LLM's PyTorch backend"
    for key in ("pipeline_parallel_size", "context_parallel_size"):
        fixed[key] = "a worker has only the GPUs that its tensor parallelism takes"
    if group.engine.max_num_tokens < group.engine.max_seq_len:
        fixed["enable_chunked_prefill"] = (
            "the longest prompt would not fit in a step; raise --max-num-tokens to "
            f"{group.engine.max_seq_len} first"
        )
    if group.costs is not None:
        fixed["kv_cache_config.dtype"] = "the plan counted the KV's bytes by --weights"
    if deployment.benchmark:
        fixed["kv_cache_config.enable_block_reuse"] = "MLPerf forbids reuse across requests"
    return fixed


def _merged(base: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in extra.items():
        if "." in key:
            raise BadInput(f"engine key {key!r} has a dot in its name: write it without quotes")
        merged[key] = _merged(_table(base, key), value) if isinstance(value, dict) else value
    return merged


def _table(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}
