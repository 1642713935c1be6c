"""The newer kinds of layer, against transformers' counts, published sizes and physics."""

import msgspec
import numpy as np
import pytest

from harness.plan.costs.gpus import GPUS
from harness.plan.costs.steady import MeanRequest
from harness.plan.from_spec.machines import machine_for, weights_gb
from harness.plan.from_spec.questions import question_of
from harness.plan.settings.chooser import EngineSettingsChooser
from splitserve.config.layout import Layout, Role, parse_layout
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import Spec
from splitserve.config.worker_shape import WorkerShape
from splitserve.policy.step_costs import StepWork
from tests.harness.plan.costs.configs import PUBLISHED, published, written
from tests.harness.plan.costs.small_models import CONFIGS, COUNTS

ONE = WorkerShape("b200")


def machine_of(name, device="b200", **keys):
    return machine_for(Spec(model=published(name), device=device, **keys))


def costs_of(name, layout, prompt, **keys):
    parsed, request = parse_layout(layout), MeanRequest.of(np.array([prompt]), np.array([100]))
    return machine_of(name, **keys).costs(parsed, parsed.decode, request)


@pytest.mark.parametrize("family", CONFIGS)
def test_weights_states_and_kv_are_what_transformers_counts(tmp_path, family):
    machine = machine_for(Spec(model=written(tmp_path, CONFIGS[family]), device="b200"))
    model, counts = machine.model, COUNTS[family]
    assert model.weight_bytes(ONE) == 2 * counts.matrices
    if not family.startswith(("deepseek", "glm")):  # whose caches the engines lay out otherwise
        short, long = (count * model.kv_bytes_per_token(ONE, count) for count in (256, 512))
        assert (long - short) / 256 == 2 * counts.cached_each_token
        assert model.state_bytes(ONE) == 4 * counts.recurrent_state + 2 * counts.conv_state * 3 / 4


def test_sparse_and_compressed_caches_have_flashmlas_layout():
    def token_bytes(name, tp):
        return machine_of(name).model.kv_bytes_per_token(WorkerShape("b200", tp), 1e5)

    assert token_bytes("DeepSeek-V3.2", 1) == token_bytes("DeepSeek-V3.2", 8) == 61 * (656 + 132)
    assert token_bytes("GLM-5.2-FP8", 1) == 78 * 656 + 21 * 132
    assert token_bytes("DeepSeek-V4-Pro", 8) == pytest.approx(30 * 716 / 4 + 31 * 584 / 128)
    buffers = 4 * (31 * 128 * 2 * 512 + 30 * 8 * 4 * (512 + 128))
    assert machine_of("DeepSeek-V4-Pro").model.state_bytes(ONE) == 61 * 128 * 584 + buffers


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen3.5-397B-A17B", 397),
        ("NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16", 550),
        ("Nemotron-H-56B-Base-8K", 56),
        ("Llama-3_3-Nemotron-Super-49B-v1", 49.9),
        ("Llama-4-Maverick-17B-128E-Instruct", 400),
        ("DeepSeek-V4-Flash", 284),
        ("GLM-5", 744),
        ("Kimi-K3", 2800),
        ("MiMo-V2-Flash", 309),
        ("Step-3.7-Flash", 196),
    ],
)
def test_a_model_has_its_published_number_of_parameters(name, billions):
    spec = Spec(model=published(name), device="b200", weights="bf16")
    assert weights_gb(spec) / 2 == pytest.approx(billions, rel=0.01)


def test_every_config_that_nvidias_planner_ships_is_planned():
    assert len(PUBLISHED) == 89
    for name in PUBLISHED:
        question = question_of(Spec(model=published(name), device="b200", backend="vllm"), None)
        chooser = EngineSettingsChooser(question)
        pool = question.pool(Role.AGGREGATED, 1, chooser.fitting_shapes[0])
        [group] = chooser.groups(Layout(None, pool))
        assert msgspec.json.decode(msgspec.json.encode(group), type=type(group)) == group
        prefill = MeanRequest.of(np.array([4096]), np.array([1]))
        least_ms = 1000 / question.machines[0].limit_qps(prefill) / pool.num_devices
        assert 1 < group.costs.step_ms(StepWork(4096, 4096**2 / 2)) / least_ms < 60, name


def test_sparse_attention_reads_no_more_beyond_its_top_k():
    def slope_ms(name, prompt):
        return costs_of(name, "1Adep8", prompt, backend="trtllm").context_token_ms

    assert slope_ms("DeepSeek-V3.2", 100_000) < slope_ms("DeepSeek-V3.2", 1000) / 4
    assert slope_ms("DeepSeek-V3.2", 100_000) < slope_ms("DeepSeek-V3", 100_000) / 3


@pytest.mark.parametrize(
    "name", ["DeepSeek-V4-Flash", "MiniMax-M3", "Llama-4-Scout-17B-16E-Instruct"]
)
def test_a_longer_context_never_costs_less_though_it_costs_less_for_each_token(name):
    lengths = np.array([500, 4000, 32_000, 256_000])
    costs = [costs_of(name, "1Atp8", each, backend="vllm") for each in lengths]
    step_ms = [
        each.step_ms(StepWork(num_decodes=32, num_context_tokens=32 * (length + 50)))
        for each, length in zip(costs, lengths, strict=True)
    ]
    assert step_ms == sorted(step_ms)
    assert 0 < costs[-1].context_token_ms < costs[0].context_token_ms
    assert 0 < costs[-1].pair_ms < costs[0].pair_ms / 2


def test_a_decode_reads_and_writes_its_whole_state_and_the_hand_off_carries_it():
    state_bytes = machine_of("Qwen3.5-35B-A3B").model.state_bytes(ONE)
    costs = costs_of("Qwen3.5-35B-A3B", "1P+1D", 1000, link="network")
    assert 1 < costs.decode_ms / (2 * state_bytes / GPUS["b200"].memory_gb_per_s / 1e6) < 4
    as_tokens = (costs.transfer_base_ms - 0.5) / costs.transfer_token_ms
    assert as_tokens == pytest.approx(state_bytes / (10 * 2 * 2 * 256 * 2))


@pytest.mark.parametrize(
    ("name", "device", "weights", "kind", "basis"),
    [
        ("Qwen3.5-27B", "b200", None, "gated delta net", "tables"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "b200", None, "Mamba2", "roofline"),
        ("GLM-5", "b200", None, "sparse attention", "tables"),
        ("GLM-5", "a100", None, "sparse attention", "roofline"),
        ("MiniMax-M3", "b200", "mxfp8", "experts", "roofline"),
    ],
)
def test_a_plan_says_which_layers_have_no_table(name, device, weights, kind, basis):
    machine = machine_of(name, device, weights=weights, backend="vllm")
    assert machine.pricing()[kind] == basis
    assert any(kind in note for note in machine.notes()) == (basis == "roofline")


def test_a_vision_tower_is_said_to_be_left_out():
    assert any("Only text" in note for note in machine_of("Qwen3.5-27B").notes())
    assert not machine_of("Qwen3-8B").notes()


@pytest.mark.parametrize("family", CONFIGS)
def test_the_embedded_engine_refuses_each_by_name(tmp_path, family):
    config = CONFIGS[family] | {"architectures": ["NewForCausalLM"]}
    with pytest.raises(UnsupportedModel, match=r"the embedded engine .*NewForCausalLM"):
        machine_for(Spec(model=written(tmp_path, config), device="h100", backend="embedded"))


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("NVIDIA-Nemotron-3-Super-120B-A12B-FP8", "h200"),
        ("DeepSeek-V4-Flash", "rtx-pro-6000"),
        ("Qwen3.5-35B-A3B", "a100"),
    ],
)
def test_a_table_of_fallback_kernels_or_of_decode_alone_is_passed_over(name, device):
    costs = costs_of(name, "1Atp2", 1000, device=device, backend="vllm")
    read_s = (
        weights_gb(Spec(model=published(name), device=device)) / 2 / GPUS[device].memory_gb_per_s
    )
    assert costs.step_ms(StepWork(num_decodes=32)) < 2 * 1000 * read_s
