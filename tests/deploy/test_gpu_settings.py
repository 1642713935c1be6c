"""The kernels, memory and links that a plan counts on are those that the workers are given."""

import pytest

from deploy import processes
from deploy.backends.trtllm import engine_config
from harness.plan.costs.gpus import GPUS
from harness.resolve import resolve
from splitserve.config.layout import parse_layout
from splitserve.config.spec import PoolSpec, Spec
from splitserve.errors import BadInput
from splitserve.policy.step_costs import StepWork
from tests.deploy.test_recipes import settings_of
from tests.harness.plan.costs.configs import DEEPSEEK, LLAMA, written

MIXTRAL = LLAMA | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
MIXTRAL |= {"num_hidden_layers": 8, "num_local_experts": 8, "num_experts_per_tok": 2}
UNPLANNED = DEEPSEEK | {"index_topk": 2048}


@pytest.fixture
def deployed(tmp_path):
    def make(backend, device, layout, config=DEEPSEEK, **keys):
        keys |= {"backend": backend, "device": device, "layouts": (layout,)}
        return resolve(Spec(model=written(tmp_path, config), **keys), parse_layout(layout))

    return make


def pools(deployment):
    return [settings_of(deployment, worker) for worker in processes.pools(deployment, ".")]


def test_a_worker_that_must_gather_is_priced_so(deployed):
    """SGLang has DeepEP for nvfp4 only in decode."""
    prefill, decode = deployed("sglang", "gb200", "1Pdep32+1Ddep32", weights="nvfp4").groups
    assert (prefill.engine.experts.exchange, decode.engine.experts.exchange) == ("gather", "deepep")
    step = StepWork(32 * 512)
    assert prefill.costs.step_ms(step) > 1.3 * decode.costs.step_ms(step)


@pytest.mark.parametrize(
    ("backend", "layout", "config", "cause"),
    [
        ("sglang", "1Adep4", MIXTRAL, "attention-dp, which SGLang lacks for Mixtral"),
        ("sglang", "1Adep32", DEEPSEEK | {"hidden_size": 7040}, "shared expert's 2048 columns"),
        ("vllm", "1Atep32", DEEPSEEK, "block's 18432 columns"),
    ],
)
def test_a_worker_that_could_not_load_is_refused(deployed, backend, layout, config, cause):
    with pytest.raises(BadInput, match=cause):
        deployed(backend, "h200", layout, config)


@pytest.mark.parametrize("drafts", [None, "mtp2", "mtp3"])
def test_a_step_of_deepep_stays_within_its_buffers(deployed, drafts):
    keys = {"speculation": drafts, "workload": "100:100"}
    sglang, vllm = (deployed(e, "h200", "1Pdep16+1Ddep32", **keys) for e in ("sglang", "vllm"))
    engine, size = sglang.groups[1].rank_engine, "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
    assert engine.max_batch_size * (1 + engine.num_drafts) <= pools(sglang)[1][size] <= 1024
    assert pools(sglang)[1][size] % 4 == 0 and size not in pools(sglang)[0]
    decode = pools(vllm)[1]
    assert 2 * decode["max-num-batched-tokens"] < decode["NVSHMEM_QP_DEPTH"] <= 2050
    with pytest.raises(BadInput, match="DeepEP takes 1,024: lower --max-batch-size"):
        deployed("sglang", "gb200", "1Pdep8+1Ddep8", decode=PoolSpec(max_batch_size=8 * 1032))


@pytest.mark.parametrize("layout", ["1Atp8", "1Adep8", "1Pdep8+1Ddep16"])
def test_vllm_asks_for_no_more_memory_than_its_default_unless_told(deployed, layout):
    assert all(s["gpu-memory-utilization"] <= 0.92 for s in pools(deployed("vllm", "b200", layout)))
    assert (
        pools(deployed("vllm", "b200", layout, kv_fraction=0.97))[0]["gpu-memory-utilization"]
        > 0.97
    )


def test_sglangs_graphs_come_out_of_the_kv(deployed):
    small, large = (
        deployed("sglang", "b200", "1Pdep8+1Ddep8", decode=PoolSpec(max_batch_size=8 * batch))
        for batch in (256, 1024)
    )
    lost = pools(small)[1]["mem-fraction-static"] - pools(large)[1]["mem-fraction-static"]
    assert lost * GPUS["b200"].memory_gb > 30


@pytest.mark.parametrize("backend", ["trtllm", "vllm", "sglang"])
def test_latent_attention_gets_blocks_of_64(deployed, backend):
    for config in (DEEPSEEK, UNPLANNED):
        assert deployed(backend, "h200", "1Atp8", config).groups[0].engine.block_size == 64
    assert deployed(backend, "b200", "1Atp8", block_size=32).groups[0].engine.block_size == 32
    with pytest.raises(BadInput, match=r"--block-size 32: on h200, .* needs 64"):
        deployed(backend, "h200", "1Atp8", block_size=32)


@pytest.mark.parametrize(
    ("layout", "is_nvlink"), [("1Ptp4+1Dtp4", True), ("1Ptp4+2Dtp2", False), ("2Atp4", False)]
)
def test_the_kv_is_in_fabric_memory_where_it_is_priced_at_nvlink(deployed, layout, is_nvlink):
    for backend, key in (
        ("vllm", "enable-cumem-allocator"),
        ("sglang", "SGLANG_MOONCAKE_CUSTOM_MEM_POOL"),
    ):
        deployment = deployed(backend, "gb200", layout, LLAMA)
        for settings in pools(deployment):
            assert (key in settings, "UCX_CUDA_IPC_ENABLE_MNNVL" in settings) == (is_nvlink,) * 2
        if deployment.layout.prefill:
            by_network = deployed(backend, "gb200", layout, LLAMA, link="network")
            assert (deployment.groups[0].costs != by_network.groups[0].costs) == is_nvlink


@pytest.mark.parametrize(
    ("device", "layout", "size_mb"),
    [("gb200", "1P+1Dtp4", 512), ("gb200", "1Ptp2+1Dtp2", None), ("b200", "1P+1Dtp4", None)],
)
def test_regrouped_heads_are_staged_where_the_buffer_can_be_shared(
    deployed, device, layout, size_mb
):
    deployment = deployed("trtllm", device, layout, LLAMA, weights="fp8", max_seq_len=1024)
    for group in deployment.groups:
        transceiver = engine_config(deployment, group)["cache_transceiver_config"]
        assert transceiver.get("kv_cache_bounce_size_mb") == size_mb
        assert transceiver["max_tokens_in_buffer"] == 8192


def test_vllm_fits_the_context_of_a_model_with_no_plan_unless_one_is_given(deployed):
    def limit(config, **keys):
        [worker] = processes.pools(deployed("vllm", "h200", "1Atp8", config, **keys), ".")
        return " ".join(worker.arguments).split("--max-model-len")[1].split()[0]

    assert limit(UNPLANNED) == "=-1"
    assert limit(UNPLANNED, max_seq_len=32768) == limit(DEEPSEEK) == "32768"
