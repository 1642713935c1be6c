import json
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import yaml

from deploy.backends import BACKENDS, shares_virtual_memory
from deploy.backends.engine_keys import flatten
from deploy.backends.trtllm import engine_config
from deploy.checkpoint import check_precision
from deploy.supervisor.launches import Launches
from router.choices import check_has_grammars
from splitserve.config.deployment import ExpertKernels
from splitserve.errors import BadInput
from tests.deploy.deployments import AWKWARD, deployment_of, planned
from tests.deploy.nvidia import needs_ai_dynamo, parse_with_dynamo

# Each was looked up in NVIDIA/TensorRT-LLM's tensorrt_llm/usage/llm_args_golden_manifest.json
# (commits 00043967 and dbeb9715), with its type or its allowed values.
# Look up a new key before adding it.
TRTLLM_KEYS = {
    "backend": {"pytorch"},
    "cache_transceiver_config.backend": {"NIXL"},
    "cache_transceiver_config.kv_cache_bounce_size_mb": int,
    "cache_transceiver_config.kv_transfer_timeout_ms": int,
    "cache_transceiver_config.max_tokens_in_buffer": int,
    "cache_transceiver_config.transceiver_runtime": {"PYTHON"},
    "context_parallel_size": int,
    "cuda_graph_config": {None},
    "cuda_graph_config.enable_padding": bool,
    "cuda_graph_config.max_batch_size": int,
    "disable_overlap_scheduler": bool,
    "enable_attention_dp": bool,
    "enable_chunked_prefill": bool,
    "enable_iter_perf_stats": bool,
    "guided_decoding_backend": {"xgrammar"},
    "kv_cache_config.dtype": {"auto", "fp8"},
    "kv_cache_config.enable_block_reuse": bool,
    "kv_cache_config.free_gpu_memory_fraction": float,
    "kv_cache_config.host_cache_size": int,
    "kv_cache_config.tokens_per_block": int,
    "kv_cache_config.use_kv_cache_manager_v2": bool,
    "max_batch_size": int,
    "max_num_tokens": int,
    "max_seq_len": int,
    "moe_config.backend": {"CUTLASS", "TRTLLM", "CUTEDSL", "DEEPGEMM"},
    "moe_expert_parallel_size": int,
    "moe_tensor_parallel_size": int,
    "pipeline_parallel_size": int,
    "scheduler_config.capacity_scheduler_policy": {"GUARANTEED_NO_EVICT", "MAX_UTILIZATION"},
    "speculative_config.decoding_type": {"MTP", "Eagle3"},
    "speculative_config.speculative_model": str,
    "speculative_config.max_draft_len": int,
    "sparse_attention_config.algorithm": {"minimax_m3"},
    "kv_cache_config.mamba_state_config.periodic_snapshot_interval": int,
    "stream_interval": int,
    "tensor_parallel_size": int,
}


def decode_config(extra, **changes):
    deployment = deployment_of("3P+5D", engine={"extra": extra}, **changes)
    return engine_config(deployment, deployment.groups[1])


@needs_ai_dynamo
@pytest.mark.parametrize("name", [AWKWARD, "--help"])
@pytest.mark.parametrize(
    ("layout", "roles"),
    [
        ("8A", [("AGGREGATED", "backend")]),
        ("2P+3Dtp2", [("PREFILL", "prefill"), ("DECODE", "backend")]),
        ("2P+6A", [("PREFILL", "prefill"), ("DECODE", "backend")]),
    ],
)
def test_dynamos_own_parser_reads_each_command_as_meant(tmp_path, monkeypatch, layout, roles, name):
    monkeypatch.setenv("DYN_NAMESPACE_WORKER_SUFFIX", "added-by-the-operator")
    deployment = deployment_of(layout, model=name, checkpoint=f"/models/{AWKWARD}")
    for group, role in zip(deployment.groups, roles, strict=True):
        launches = Launches(deployment, tmp_path / AWKWARD)
        launch = launches.worker("worker", deployment, group, ("4", "5"), 5600)
        parsed = parse_with_dynamo(launch.command[1:])
        assert (parsed.disaggregation_mode.name, parsed.component) == role
        assert (parsed.namespace, parsed.endpoint) == ("splitserve-pool", "generate")
        assert (parsed.model, parsed.served_model_name) == (deployment.checkpoint, name)
        written = yaml.safe_load(Path(parsed.extra_engine_args).read_text())
        assert written == engine_config(deployment, group)
        assert launch.environment["CUDA_VISIBLE_DEVICES"] == "4,5"


@needs_ai_dynamo
def test_dynamos_parser_does_refuse_an_unknown_flag():
    with pytest.raises(SystemExit):
        parse_with_dynamo(["-m", "dynamo.trtllm", "--no-such-flag", "1"])


def test_every_engine_key_is_one_of_tensorrt_llms():
    seen = set()
    settings = {"num_drafts": 2, "experts": ExpertKernels("all_to_all", "cutedsl")}
    large = planned(deployment_of("1Ptep4+1Ddep4", engine=settings, device="gb200"))
    settings = {"num_drafts": 2, "draft_method": "eagle", "host_cache_gb": 8.0}
    small = deployment_of("8A", engine=settings, weights="bf16", draft_model="owner/draft")
    settings = {"prefix_caching": True, "state_interval": 256}
    mixed = deployment_of("2P+3Dtp2", engine=settings, traits=("state", "block-sparse"))
    for deployment in (planned(mixed), small, large):
        for group in deployment.groups:
            for key, value in flatten(engine_config(deployment, group)):
                allowed = TRTLLM_KEYS[key]
                assert value in allowed if isinstance(allowed, set) else type(value) is allowed
                seen.add(key)
    assert seen == set(TRTLLM_KEYS)


def test_engine_settings_are_those_planned():
    deployment = deployment_of("2P+3Dtp2")
    prefill, decode = (engine_config(deployment, group) for group in deployment.groups)
    keys = ("tensor_parallel_size", "max_batch_size", "max_num_tokens", "max_seq_len")
    assert [prefill[key] for key in keys] == [1, 64, 4096, 2048]
    assert [decode[key] for key in keys] == [2, 768, 1280, 2048]
    assert prefill["disable_overlap_scheduler"] and not decode["disable_overlap_scheduler"]
    assert decode["cuda_graph_config"]["max_batch_size"] == 768
    assert prefill["cache_transceiver_config"] == decode["cache_transceiver_config"]
    assert decode["kv_cache_config"] == {
        "dtype": "fp8",
        "free_gpu_memory_fraction": 0.93,
        "tokens_per_block": 32,
        "enable_block_reuse": False,
    }


@pytest.mark.parametrize(
    ("settings", "is_on"),
    [
        ({}, True),
        ({"num_drafts": 2}, False),
        ({"num_drafts": 2, "extra": {"guided_decoding_backend": "xgrammar"}}, True),
    ],
)
def test_grammars_go_with_drafts_only_when_asked_and_are_otherwise_refused(settings, is_on):
    deployment = deployment_of("1P+1D", engine=settings, backend="trtllm")
    for group in deployment.groups:
        assert ("guided_decoding_backend" in engine_config(deployment, group)) == is_on
    with nullcontext() if is_on else pytest.raises(BadInput, match="off with --speculation"):
        check_has_grammars(deployment)


def test_attention_dp_counts_the_gpus_and_takes_one_ranks_limits():
    deployment = deployment_of("1Ptep4+1Ddep32", engine={"num_drafts": 3, "max_num_tokens": 8192})
    prefill, decode = (engine_config(deployment, group) for group in deployment.groups)
    keys = ("tensor_parallel_size", "moe_expert_parallel_size", "enable_attention_dp")
    assert [prefill[key] for key in keys] == [4, 4, False]
    assert [decode[key] for key in keys] == [32, 32, True]
    assert (decode["max_batch_size"], decode["max_num_tokens"]) == (768 // 32, 8192 // 32)
    assert decode["cuda_graph_config"]["max_batch_size"] == 768 // 32
    assert prefill["speculative_config"] == {"decoding_type": "MTP", "max_draft_len": 3}


@pytest.mark.parametrize(
    ("is_planned", "has_window", "given", "written"),
    [
        (True, False, None, False),
        (True, True, None, True),
        (True, False, True, True),
        (False, False, None, None),  # some models have no V1
    ],
)
def test_the_kv_manager_is_pinned_for_a_planned_model(is_planned, has_window, given, written):
    key = "use_kv_cache_manager_v2"
    extra = {"kv_cache_config": {key: given}} if given else {}
    deployment = deployment_of("1P+1D", engine={"extra": extra}, has_sliding_window=has_window)
    deployment = planned(deployment) if is_planned else deployment
    for group in deployment.groups:
        assert engine_config(deployment, group)["kv_cache_config"].get(key) is written
        assert shares_virtual_memory(deployment, group) is (written is not False)


def test_a_worker_inside_a_slurm_step_does_not_inherit_it(tmp_path, monkeypatch):
    for name in ("SLURM_JOB_ID", "PMIX_RANK", "PMIX_HOSTNAME"):
        monkeypatch.setenv(name, "7")
    deployment = deployment_of("8A")
    launch = Launches(deployment, tmp_path).worker("w", deployment, deployment.groups[0], ("0",), 1)
    assert [name for name in launch.environment if name.startswith(("SLURM", "PMIX"))] == [
        "PMIX_HOSTNAME"
    ]


def test_a_bf16_kv_is_refused_where_the_checkpoint_would_overrule_it(tmp_path):
    record = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(record))
    BACKENDS["trtllm"].check_config(planned(deployment_of("8A")), tmp_path)
    with pytest.raises(BadInput, match="pass --kv-dtype fp8"):
        deployment = planned(deployment_of("8A", engine={"kv_dtype": "bf16"}))
        BACKENDS["trtllm"].check_config(deployment, tmp_path)


def test_further_keys_merge_into_the_planned_tables():
    config = decode_config(
        {
            "print_iter_log": True,
            "max_batch_size": 768,
            "kv_cache_config": {"enable_block_reuse": True},
            "cuda_graph_config": {"batch_sizes": [1, 64]},
        }
    )
    assert config["print_iter_log"]
    assert config["kv_cache_config"]["enable_block_reuse"]
    assert config["kv_cache_config"]["free_gpu_memory_fraction"] == 0.93
    assert config["cuda_graph_config"] == {"enable_padding": True, "batch_sizes": [1, 64]}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"max_batch_size": 8}, "--max-batch-size"),
        ({"tensor_parallel_size": 2}, "the layout"),
        ({"model": "other"}, "--checkpoint"),
        ({"kv_cache_config": {"free_gpu_memory_fraction": 0.5}}, "--kv-fraction"),
        ({"kv_cache_config": 3}, "dropped"),
        ({"kv_cache_config": {"enable_block_reuse": True}}, "MLPerf forbids"),
        ({"enable_chunked_prefill": False}, "the longest prompt would not fit"),
        ({"kv_cache_config.dtype": "auto"}, "has a dot"),
    ],
)
def test_a_key_that_contradicts_the_plan_is_refused_with_the_way_to_set_it(extra, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        decode_config(extra, benchmark=True)


def test_a_block_size_that_tensorrt_llm_cannot_use_is_refused():
    deployment = deployment_of("8A", engine={"block_size": 48})
    with pytest.raises(BadInput, match="power of two"):
        engine_config(deployment, deployment.groups[0])


@pytest.mark.parametrize(
    ("name", "content", "held"),
    [
        ("config.json", {"time_step_limit": [0, float("inf")]}, "bf16"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "nvfp4"),
    ],
)
def test_a_checkpoint_of_another_precision_than_planned_is_refused(tmp_path, name, content, held):
    (tmp_path / name).write_text(json.dumps(content))
    check_precision("owner/model", tmp_path, held)
    with pytest.raises(BadInput, match=f"holds {held} weights, but the settings are for int8"):
        check_precision("owner/model", tmp_path, "int8")


@pytest.mark.parametrize("content", [b"", b"[]", b'{"quantization": 4}', b'{"\xff": 1}'])
def test_a_damaged_quantisation_record_is_named(tmp_path, content):
    (tmp_path / "hf_quant_config.json").write_bytes(content)
    with pytest.raises(BadInput, match=r"hf_quant_config\.json is damaged"):
        check_precision("owner/model", tmp_path, "nvfp4")
