"""GPU step costs and sizes, against physics and against models' published sizes."""

import numpy as np
import pytest
from msgspec import structs

from harness.plan.costs.gpus import GPUS
from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.token_budget import BatchLimits
from harness.plan.from_spec.machines import machine_for, weights_gb
from harness.plan.from_spec.questions import question_of
from harness.plan.settings.chooser import EngineSettingsChooser
from harness.workload.load import load_workload
from splitserve.config.engines import ALL_KERNELS
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.config.worker_shape import WorkerShape
from splitserve.errors import BadInput
from splitserve.policy.step_costs import StepWork
from tests.harness.plan.costs.configs import DEEPSEEK, GPT_OSS, LLAMA, written

SHAPE = MeanRequest.of(np.array([4000]), np.array([500]))


@pytest.fixture
def spec_of(tmp_path):
    def make(config, device="b200", **keys):
        return Spec(model=written(tmp_path / config["model_type"], config), device=device, **keys)

    return make


def costs_of(spec, layout):
    parsed = parse_layout(layout)
    return machine_for(spec).costs(parsed, parsed.decode, SHAPE)


def decoding(batch):
    return StepWork(num_decodes=batch, num_context_tokens=batch * 4000)


@pytest.mark.parametrize("device", GPUS)
def test_no_step_beats_the_gpus_memory_or_its_arithmetic(device):
    gpu = GPUS[device]
    for weights, tflops in gpu.tflops.items():
        spec = Spec(model="llama2-70b", device=device, weights=weights)
        costs = costs_of(spec, "1A")
        read_ms = 1000 * weights_gb(spec) / gpu.memory_gb_per_s
        multiply_ms = 2 * 68.45e9 * 8192 / tflops / 1e9
        assert 1 < costs.step_ms(StepWork(num_decodes=1)) / read_ms < 4
        assert 1 < costs.step_ms(StepWork(8192)) / multiply_ms < 4
        assert list(costs.dense_ms) == sorted(costs.dense_ms)


@pytest.mark.parametrize("device", ["a100", "rtx-pro-6000", "h200", "gb300"])
def test_every_engine_prices_experts_and_latents_above_their_limit(spec_of, device):
    times = []
    for backend in ALL_KERNELS:
        for config, weights in ((DEEPSEEK, "bf16"), (GPT_OSS, None)):
            spec = spec_of(config, device, backend=backend, weights=weights)
            least_ms = 1000 / machine_for(spec).limit_qps(
                MeanRequest.of(np.array([4000]), np.array([1]))
            )
            can_spread = (device, backend, config) != ("a100", "sglang", GPT_OSS)
            for layout in ("1Atp8", "1Atep8", "1Adep8")[: 3 if can_spread else 1]:
                step_ms = costs_of(spec, layout).step_ms(StepWork(8 * 4000, 8 * 4000**2 / 2))
                assert 1 < step_ms / least_ms < 30
                times.append(step_ms)
    assert len(set(times)) == len(times) >= 16  # each engine has its own tables


def test_models_have_their_published_sizes(spec_of):
    assert weights_gb(spec_of(LLAMA)) == pytest.approx(138, rel=0.002)
    assert weights_gb(spec_of(DEEPSEEK, weights="bf16")) == pytest.approx(2 * 671, rel=0.002)
    assert weights_gb(spec_of(GPT_OSS)) == pytest.approx(65.3, rel=0.005)


def test_kv_is_sliced_only_down_to_one_head_and_a_latent_never(spec_of):
    def token_bytes(spec, length=4000, **shape):
        return machine_for(spec).model.kv_bytes_per_token(WorkerShape("b200", **shape), length)

    llama, deepseek = spec_of(LLAMA, weights="nvfp4"), spec_of(DEEPSEEK)
    assert token_bytes(llama) == 163_840
    assert token_bytes(structs.replace(llama, kv_dtype="bf16")) == 2 * 163_840
    assert token_bytes(llama, tp=16) == token_bytes(llama, tp=8) == 163_840 / 8
    assert token_bytes(deepseek, tp=8) == token_bytes(deepseek) == 35_136
    assert token_bytes(spec_of(GPT_OSS), 128) == 2 * 36_864
    assert token_bytes(spec_of(GPT_OSS), 12_800) == pytest.approx(1.01 * 36_864)


def test_attention_dp_caches_more_and_makes_all_ranks_wait_for_one_prompt(spec_of):
    spec = spec_of(DEEPSEEK)
    sliced, spread = (parse_layout(each).decode for each in ("1Atep8", "1Adep8"))
    tokens = [
        machine_for(spec).kv_tokens(each, BatchLimits(8192, 256), SHAPE, 8192)
        for each in (sliced, spread)
    ]
    assert 6 < tokens[1] / tokens[0] < 8  # every rank holds all of attention's weights
    tep, dep = costs_of(spec, "1Atep8"), costs_of(spec, "1Adep8")
    one, eight = StepWork(4000, 4000**2 / 2), StepWork(8 * 4000, 8 * 4000**2 / 2)
    assert dep.step_ms(one) > tep.step_ms(one) and dep.step_ms(eight) < 3 * dep.step_ms(one)
    assert dep.step_ms(decoding(1024)) < tep.step_ms(decoding(1024))


def test_a_small_batch_reads_only_the_experts_that_it_touches(spec_of):
    spec = spec_of(GPT_OSS)
    read_all_ms = 1000 * weights_gb(spec) / GPUS["b200"].memory_gb_per_s
    costs = costs_of(spec, "1A")
    assert costs.step_ms(decoding(1)) < read_all_ms / 2 < read_all_ms < costs.step_ms(decoding(256))


def test_drafts_lengthen_a_step_by_less_than_they_feed(spec_of):
    plain, drafting = (
        costs_of(spec_of(DEEPSEEK, speculation=each), "1Atep8").step_ms(decoding(8))
        for each in (None, "mtp3")
    )
    assert 1.1 < drafting / plain < 2.5


def test_slices_across_machines_pay_for_the_network(spec_of):
    spec = spec_of(LLAMA, "h100")
    assert costs_of(spec, "1Atp16").step_ms(decoding(8)) > costs_of(spec, "1Atp8").step_ms(
        decoding(8)
    )
    assert "tp16" not in [shape.suffix for shape in machine_for(spec).worker_shapes()]
    too_large = machine_for(spec_of(DEEPSEEK, "h100"))
    assert {"tp16", "tep16", "dep16"} <= {shape.suffix for shape in too_large.worker_shapes()}


@pytest.mark.parametrize(
    ("config", "keys", "layout", "cause"),
    [
        (LLAMA, {}, "1Atp3", "does not divide the model's 64 attention heads"),
        (LLAMA, {}, "1Adep8", "spreads experts, and .* has none"),
        (LLAMA, {"speculation": "mtp1"}, "1A", "no layer for multi-token prediction"),
        (LLAMA, {"weights": "mxfp4"}, "1A", "mxfp4 is planned only for experts"),
        (DEEPSEEK, {}, "1Adep12", "does not fill whole machines of 8"),
        (DEEPSEEK, {}, "1Adep80", "limit of 72 GPUs"),
        (DEEPSEEK, {}, "1Atp32", "within a block of 128 scales"),
    ],
)
def test_what_a_model_cannot_do_is_refused_by_name(spec_of, config, keys, layout, cause):
    with pytest.raises(BadInput, match=cause):
        costs_of(spec_of(config, **keys), layout)


def test_a_short_offline_run_foretells_the_full_one():
    spec = Spec(model="llama2-70b", device="h200", scenario="offline", min_duration_s=20_000)
    question = question_of(spec, load_workload(spec))
    load = question.load
    groups = EngineSettingsChooser(question).groups(parse_layout("1P+1D"))
    short, full = (load.run(groups, load.estimate_qps(groups), short=s) for s in (True, False))
    assert short.is_cut and not full.is_cut
    assert short.qps == pytest.approx(full.qps, rel=0.01)
