import json

import pytest
import yaml

from deploy import processes
from deploy.backends.trtllm import engine_config
from deploy.targets.options import Footprint, TargetOptions
from deploy.targets.write import on_target, target_files
from harness.plan.api import plan
from harness.workload.load import load_workload
from splitserve.config.spec import PoolSpec, Spec
from splitserve.errors import BadInput
from tests.deploy.deployments import deployment_of, planned

HOST = {"host_cache_gb": 100.0, "prefix_caching": True}
EAGLE = {"num_drafts": 3, "draft_method": "eagle"}
OPTIONS = TargetOptions(
    image="ours", footprint=Footprint(checkpoint_gb=40, device_memory_gb={"rtx-pro-6000": 96})
)


def values_after(flag, deployment):
    words = [worker.arguments for worker in processes.pools(planned(deployment), ".")]
    return [each[each.index(flag) + 1] for each in words]


def written(deployment, target):
    files = target_files(on_target(planned(deployment), target), target, OPTIONS)
    return list(yaml.safe_load_all(files[f"{target}.yaml"]))


def test_vllm_keeps_nixl_beside_host_memory_which_is_counted_for_a_rank():
    deployment = deployment_of("1Ptp2+1Ddep4", backend="vllm", engine=HOST)
    configs = map(json.loads, values_after("--kv-transfer-config", deployment))
    for config, role, size in zip(configs, ("producer", "consumer"), (200e9, 100e9), strict=True):
        nixl, host = config["kv_connector_extra_config"]["connectors"]
        assert (nixl["kv_connector"], nixl["kv_role"]) == ("NixlConnector", f"kv_{role}")
        assert host["kv_connector_extra_config"]["cpu_bytes_to_use"] == size
    [alone] = values_after("--kv-transfer-config", deployment_of("1A", backend="vllm", engine=HOST))
    assert json.loads(alone)["kv_connector"] == "OffloadingConnector"


def test_sglang_and_tensorrt_llm_count_host_memory_for_a_gpu():
    sglang = deployment_of("1Atp2", backend="sglang", engine=HOST)
    assert values_after("--hicache-size", sglang) == ["100"]
    trtllm = deployment_of("1Atp2", engine=HOST)
    assert engine_config(trtllm, trtllm.groups[0])["kv_cache_config"]["host_cache_size"] == 100e9


def test_a_pod_has_the_memory_for_its_host_cache_and_vllm_is_told_the_pods_address():
    def worker(engine):
        documents = written(deployment_of("1Atp2", backend="vllm", engine=engine), "kubernetes")
        [graph] = [each for each in documents if each["kind"] == "DynamoGraphDeployment"]
        component = graph["spec"]["components"][-1]
        main = component["podTemplate"]["spec"]["containers"][0]
        amounts = [each["memory"] for each in main["resources"].values()]
        return [int(each[:-2]) for each in (*amounts, component["sharedMemorySize"])], main["env"]

    (without, _), (with_cache, environment) = worker({}), worker(HOST)
    assert [more - less for more, less in zip(with_cache, without, strict=True)] == [188] * 3
    [address] = [each for each in environment if each["name"] == "VLLM_NIXL_SIDE_CHANNEL_HOST"]
    assert address["valueFrom"] == {"fieldRef": {"fieldPath": "status.podIP"}}


def test_each_engine_is_given_the_draft_model():
    vllm, sglang, trtllm = (
        deployment_of("1A", backend=name, engine=EAGLE, draft_model="owner/draft")
        for name in ("vllm", "sglang", "trtllm")
    )
    [drafts] = map(json.loads, values_after("--speculative-config", vllm))
    assert drafts == {"method": "eagle3", "model": "owner/draft", "num_speculative_tokens": 3}
    assert values_after("--speculative-draft-model-path", sglang) == ["owner/draft"]
    drafts = engine_config(trtllm, trtllm.groups[0])["speculative_config"]
    assert (drafts["decoding_type"], drafts["speculative_model"]) == ("Eagle3", "owner/draft")
    with pytest.raises(BadInput, match="--draft-model"):
        processes.pools(deployment_of("1A", backend="vllm", engine=EAGLE), ".")


def test_a_draft_models_folder_is_mounted_beside_a_checkpoint_from_the_hub(tmp_path):
    deployment = deployment_of("1A", backend="sglang", engine=EAGLE, draft_model=str(tmp_path))
    services = written(deployment, "compose")[0]["services"].values()
    [worker] = [each for each in services if "dynamo.sglang" in each["command"]]
    path = worker["command"][worker["command"].index("--speculative-draft-model-path") + 1]
    assert {each["target"]: each["source"] for each in worker["volumes"]}[path] == str(tmp_path)
    pods = yaml.safe_dump_all(written(deployment, "kubernetes"))
    assert f"mountPath: {path}" in pods
    assert f"path: {tmp_path}" in pods


@pytest.mark.parametrize(
    ("backend", "keys", "advice"),
    [
        ("vllm", {"kv-offloading-size": 64}, "--host-cache-gb"),
        ("vllm", {"kv_transfer_config": {"kv_connector": "LMCacheConnectorV1"}}, "--host-cache-gb"),
        ("vllm", {"gpu_memory_utilization": 0.5}, "--kv-fraction"),
        ("vllm", {"cpu_offload_gb": 10}, "cannot price"),
        ("sglang", {"enable_hierarchical_cache": True}, "--host-cache-gb"),
        ("sglang", {"speculative_algorithm": "NGRAM"}, "--speculation"),
        ("trtllm", {"kv_cache_config": {"host_cache_size": 10**9}}, "--host-cache-gb"),
        ("trtllm", {"kv_cache_config": {"max_tokens": 4096}}, "--kv-fraction"),
    ],
)
def test_a_key_that_changes_capacity_is_refused_by_plan_and_by_deploy(backend, keys, advice):
    spec = Spec(model="llama3.1-8b", device="h100", backend=backend, decode=PoolSpec(engine=keys))
    with pytest.raises(BadInput, match=advice):
        plan(spec, load_workload(spec))
    deployment = planned(deployment_of("1A", backend=backend, engine={"extra": keys}))
    with pytest.raises(BadInput, match=advice):
        processes.pools(deployment, "."), processes.config_files(deployment)
