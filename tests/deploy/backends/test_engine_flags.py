"""vLLM's and SGLang's commands. `tests/vllm/test_parsers.py` gives them to the real parsers."""

import re

import pytest

from deploy import processes
from deploy.backends import BACKENDS
from harness.cli.main import main
from splitserve.errors import BadInput
from splitserve.runtime.identity import LABEL_VARIABLE
from tests.deploy.deployments import deployment_of, planned
from tests.deploy.nvidia import install_nvidia_smi


def command(backend, extra, **changes):
    deployment = deployment_of("1P+1D", backend=backend, engine={"extra": extra}, **changes)
    return processes.workers(planned(deployment), ".")[-1].arguments


@pytest.mark.parametrize(
    ("backend", "extra", "message"),
    [
        ("vllm", {"max_num_seqs": 8}, "--max-batch-size"),
        ("vllm", {"--max-num-seq": 8}, "short for max_num_seqs"),
        ("vllm", {"gpu-memory-utilization": 0.5}, "--kv-fraction"),
        ("vllm", {"kv_transfer_config": "{}"}, "kv_role cannot be 'dropped'"),
        ("vllm", {"no_enable_prefix_caching": False}, "MLPerf forbids"),
        ("vllm", {"a b": 1}, "no flag's name"),
        ("sglang", {"tp": 2}, "the layout"),
        ("sglang", {"tensor_parallel_size": 2}, "the layout"),
        ("sglang", {"disable_radix_cache": False}, "MLPerf forbids"),
    ],
)
def test_a_key_that_contradicts_the_plan_is_refused_in_any_spelling(backend, extra, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        command(backend, extra, benchmark=True)


@pytest.mark.parametrize("backend", ["trtllm", "vllm", "sglang"])
@pytest.mark.parametrize("chooses", [False, True])
def test_an_engine_that_chooses_its_own_limits_is_told_none(backend, chooses):
    limits = {"max_batch_size": 777, "max_num_tokens": 7776, "engine_chooses_limits": chooses}
    deployment = deployment_of("1P+1D", backend=backend, engine=limits)
    for worker in processes.workers(deployment, "."):
        told = str((worker.arguments, BACKENDS[backend].config_files(deployment, worker.group)))
        assert {"777", "7776"} & set(re.findall(r"\d+", told)) == (
            set() if chooses else {"777", "7776"}
        )


def test_a_table_merges_into_the_planned_one():
    words = command("vllm", {"kv_transfer_config": {"kv_load_failure_policy": "fail"}})
    table = words[words.index("--kv-transfer-config") + 1]
    assert '"kv_role":"kv_consumer"' in table and '"kv_load_failure_policy":"fail"' in table


@pytest.mark.parametrize(
    ("backend", "keys"),
    [
        ("trtllm", {"kv_cache_config": {"enable_block_reuse": True}}),
        ("vllm", {"enable-prefix-caching": True}),
        ("sglang", {"disable_radix_cache": False}),
    ],
)
def test_prefix_caching_is_off_unless_a_key_turns_it_on(backend, keys):
    assert BACKENDS[backend].reuses_prefixes(keys) and not BACKENDS[backend].reuses_prefixes({})


def test_a_name_that_the_stock_router_would_cut_into_aliases_is_refused():
    with pytest.raises(BadInput, match="--served-model-name"):
        command("vllm", {}, model="my model", router="dynamo")


def test_the_ranks_of_all_replicas_have_side_channels_of_their_own_on_loopback():
    deployment = deployment_of("1Pdep2+1Ddep4", backend="vllm", replicas=2)
    settings = [worker.environment for worker in processes.workers(deployment, ".")]
    firsts = [int(each["VLLM_NIXL_SIDE_CHANNEL_PORT"]) - 5600 for each in settings]
    assert firsts == [0, 2, 4, 8]
    assert {each["VLLM_NIXL_SIDE_CHANNEL_HOST"] for each in settings} == {"127.0.0.1"}
    assert all([*pod.environment] == [LABEL_VARIABLE] for pod in processes.pools(deployment, "."))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--backend sglang", "needs GPUs"),
        ("--backend sglang --device h100 --layout 1P+1A", "no hybrid"),
        ("--backend sglang --device h100 --kv-blocks 99", "--kv-fraction"),
        ("--backend vllm --device h100 --no-hold-first-token", "from the decode worker"),
        ("--backend vllm --block-size 16", "a multiple of 32"),
        ("--backend vllm --kv-fraction 0.5", "--kv-blocks"),
        ("--backend vllm --speculation mtp1", "--speculation"),
        ("--backend vllm --layout 1Adep2", "write tpN"),
        ("--backend embedded --engine a=1", "no engine keys"),
        ("--backend embedded --device h100 --layout 1Atp2", "no tensor parallelism"),
    ],
)
def test_what_an_engine_cannot_do_is_refused_by_name(flags, cause, capsys):
    assert main(["serve", "--model", "llama3.1-8b", *flags.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("num_gpus", "flags", "cause"),
    [
        (0, "--layout 1A", "needs GPUs"),
        (8, "--layout 1Atp16", "--target kubernetes"),
        (8, "--layout 1A --kv-fraction 0.5", "--engine gpu_memory_utilization"),
        (8, "--layout 1A", "has no vllm"),
        (8, "--layout 1A --host 0.0.0.0", "needs an API key"),
        (8, "--layout 1A --worker-python /nowhere/python", "cannot run /nowhere/python"),
    ],
)
def test_what_cannot_run_here_is_refused_before_any_download(
    tmp_path, monkeypatch, capsys, num_gpus, flags, cause
):
    install_nvidia_smi(tmp_path, monkeypatch, count=num_gpus)
    monkeypatch.setattr("harness.cli.serve.localize", None)
    (tmp_path / "config.json").write_text('{"architectures": ["SomethingNew"]}')
    usual = ["--model", str(tmp_path), "--device", "h100", "--backend", "vllm"]
    assert main(["serve", *usual, *flags.split()]) == 2
    assert cause in capsys.readouterr().err
