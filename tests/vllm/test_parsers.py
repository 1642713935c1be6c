"""Every command that we write for vLLM and SGLang, read by that engine's own argument parser."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from deploy import processes
from tests.deploy.deployments import deployment_of, planned

SHARES = {"weights_share": 0.5, "kv_share": 0.372}  # 93% of the 40% that is free
FURTHER = {
    "vllm": {"enforce-eager": True, "no_async_scheduling": True, "cudagraph_capture_sizes": [1, 8]},
    "sglang": {"schedule-policy": "lpm", "disable_radix_cache": False, "enable_mixed_chunk": True},
}


def cases(engine):
    """By name, the layout and what differs from nvfp4 weights on GPUs."""
    return {
        "aggregated": ("8A", {}, {"weights": "bf16", "model": "--a name"}),
        "split": ("2P+3Dtp2", {}, {}),
        "experts": ("1Ptep4+1Ddep4", {"num_drafts": 3, "max_num_tokens": 4096}, {}),
        "mxfp4": ("1Atep2", {"kv_dtype": "bf16"}, {"weights": "mxfp4", "benchmark": True}),
        "cached": ("1P+1Ddep2", {"prefix_caching": True}, {}),
        "further": ("1A", {"extra": FURTHER[engine]}, {}),
        "pods": ("1Ptep16+1Ddep32", {"max_num_tokens": 8192}, {"device": "gb200"}),
    }


def parsed_by(engine, python, model, folder):
    commands, environment = {}, os.environ | {"HF_HUB_OFFLINE": "1"}
    for case, (layout, settings, changes) in cases(engine).items():
        deployment = planned(
            deployment_of(
                layout, engine=SHARES | settings, backend=engine, checkpoint=str(model), **changes
            )
        )
        listed = processes.pools if case == "pods" else processes.workers
        for process in listed(deployment, "."):
            assert process.arguments[:2] == ["-m", f"dynamo.{engine}"]
            commands[f"{case} {process.group.pool.role}"] = process.arguments[2:]
            environment |= process.environment  # a pod's parser must not look for its address
    commands["unknown"] = [*commands["split decode"], "--no-such-flag"]
    (folder / "commands.json").write_text(json.dumps(commands))
    script = Path(__file__).with_name("parse_commands.py")
    subprocess.run(
        [python, "-P", script, engine, "commands.json", "results.json"],
        cwd=folder,
        env=environment,
        check=True,
    )
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def vllm(vllm_python, tiny_model, tmp_path_factory):
    return parsed_by("vllm", vllm_python, tiny_model, tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module")
def sglang(vllm_python, tiny_model, tmp_path_factory):
    return parsed_by("sglang", vllm_python, tiny_model, tmp_path_factory.mktemp("sglang"))


def assert_has(parsed, **expected):
    assert {key: parsed[key] for key in expected} == expected


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_every_command_is_taken_in_its_role_and_an_unknown_flag_is_not(engine, request):
    parsed = dict(request.getfixturevalue(engine))
    assert parsed.pop("unknown") is None
    assert len(parsed) == 11
    for name, settings in parsed.items():
        role = name.split()[1]
        component = "prefill" if role == "prefill" else "backend"
        assert settings["where"] == f"splitserve-pool.{component}.generate"
        assert role.startswith(settings["mode"])


def test_vllm_gets_the_planned_settings(vllm):
    assert_has(
        vllm["split decode"],
        tensor_parallel_size=2,
        max_num_seqs=768,
        max_num_batched_tokens=1280,
        max_model_len=2048,
        block_size=32,
        stream_interval=50,
        gpu_memory_utilization=0.972,
        kv_cache_dtype="fp8",
        enable_prefix_caching=False,
        max_cudagraph_capture_size=768,
    )
    for role, kv_role in (("prefill", "kv_producer"), ("decode", "kv_consumer")):
        transfer = vllm[f"split {role}"]["kv_transfer_config"]
        assert_has(transfer, kv_connector="NixlConnector", kv_role=kv_role)
    assert_has(
        vllm["aggregated aggregated"],
        kv_transfer_config=None,
        kv_cache_dtype="auto",
        served_model_name=["--a_name"],
    )
    assert_has(vllm["mxfp4 aggregated"], kv_cache_dtype="bfloat16", enable_expert_parallel=True)


def test_vllm_spreads_experts_and_takes_one_ranks_limits(vllm):
    drafts = {"method": "mtp", "num_speculative_tokens": 3}
    both = {"enable_expert_parallel": True, "speculative_config": drafts}
    assert_has(vllm["experts prefill"], tensor_parallel_size=4, data_parallel_size=1, **both)
    assert_has(vllm["experts decode"], tensor_parallel_size=1, data_parallel_size=4, **both)
    assert_has(vllm["experts decode"], max_num_seqs=192, max_num_batched_tokens=1024)
    assert_has(vllm["pods decode"], data_parallel_size=32, max_num_seqs=24)


def test_sglang_gets_the_planned_settings(sglang):
    assert_has(
        sglang["split decode"],
        tp_size=2,
        max_running_requests=768,
        chunked_prefill_size=1280,
        context_length=2048 + 8,
        page_size=32,
        stream_interval=50,
        mem_fraction_static=0.872,
        kv_cache_dtype="fp8_e4m3",
        disable_radix_cache=True,
        disaggregation_transfer_backend="nixl",
        host="127.0.0.1",
    )
    assert_has(sglang["mxfp4 aggregated"], kv_cache_dtype="bf16", ep_size=2)


def test_sglang_spreads_experts_and_takes_the_whole_workers_limits(sglang):
    both = {"tp_size": 4, "ep_size": 4, "speculative_num_steps": 3}
    assert_has(sglang["experts prefill"], enable_dp_attention=False, **both)
    assert_has(sglang["experts decode"], enable_dp_attention=True, dp_size=4, **both)
    assert_has(sglang["experts decode"], max_running_requests=768, chunked_prefill_size=4096)
    assert_has(sglang["pods decode"], tp_size=32, dp_size=32, dist_init_addr=None, host="0.0.0.0")


def test_each_engine_caches_prefixes_and_publishes_their_events(vllm, sglang):
    for role in ("prefill", "decode"):
        assert_has(vllm[f"cached {role}"], enable_prefix_caching=True)
        events = vllm[f"cached {role}"]["kv_events_config"]
        assert_has(events, enable_kv_cache_events=True, publisher="zmq")
    assert_has(sglang["cached prefill"], disable_radix_cache=False)
    assert json.loads(sglang["cached prefill"]["kv_events_config"])["publisher"] == "zmq"
    assert_has(sglang["cached decode"], disable_radix_cache=True, kv_events_config=None)


def test_further_keys_reach_each_engine(vllm, sglang):
    assert_has(
        vllm["further aggregated"],
        enforce_eager=True,
        async_scheduling=False,
        cudagraph_capture_sizes=[1, 8],
    )
    assert_has(
        sglang["further aggregated"],
        schedule_policy="lpm",
        disable_radix_cache=False,
        enable_mixed_chunk=True,
    )
