"""Step costs against physics, the fit against a known answer, and this CPU's profile."""

import numpy as np
import pytest
from msgspec import structs

from harness.models import PRESETS
from harness.plan.api import plan
from harness.plan.costs import cpu_costs
from harness.plan.costs.fitted import fitted
from harness.plan.costs.gpu_costs import GpuModel, gpu_costs
from harness.plan.costs.gpus import GPUS
from harness.plan.costs.machines import machine_for
from harness.plan.fit.robust_least_squares import least_error
from harness.plan.search.runs import Runs
from harness.plan.search.settings import Sizer
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.policy.step_costs import StepWork

LLAMA = PRESETS["llama2-70b"].config


@pytest.mark.parametrize("device", GPUS)
def test_no_step_beats_the_gpus_memory_or_its_arithmetic(device):
    gpu = GPUS[device]
    for weights, tflops in gpu.tflops.items():
        model = GpuModel.of(LLAMA, device, weights)
        costs = gpu_costs(model, 1, fitted().constants[gpu.family], 64)
        read_ms = model.weight_bytes(1) / gpu.memory_gb_per_s / 1e6
        multiply_ms = 2 * 68.45e9 * 8192 / tflops / 1e9
        assert 1 < costs.step_ms(StepWork(num_decodes=1)) / read_ms < 4
        assert 1 < costs.step_ms(StepWork(8192)) / multiply_ms < 4
        assert list(costs.dense_ms) == sorted(costs.dense_ms)


def test_llama_2_has_its_known_size():
    model = GpuModel.of(LLAMA, "b200", "nvfp4")
    assert model.kv_bytes_per_token(1) == 163_840
    assert model.kv_bytes_per_token(16) == model.kv_bytes_per_token(8)  # KV heads are copied
    assert GpuModel.of(LLAMA, "b200", "bf16").weight_bytes(1) == pytest.approx(138e9, rel=0.002)


def test_a_short_offline_run_foretells_the_full_one():
    spec = Spec(model="llama2-70b", device="h200", scenario="offline", min_duration_s=20_000)
    workload = load_workload(spec)
    runs = Runs(spec, workload)
    groups = Sizer(spec, machine_for(spec), workload).groups(parse_layout("1P+1D"))
    short, full = (runs.run(groups, runs.estimate_qps(groups), short=s) for s in (True, False))
    assert short.is_cut and not full.is_cut
    assert short.qps == pytest.approx(full.qps, rel=0.01)


def test_one_wild_result_barely_moves_a_fit():
    results = np.array([0.2] * 9 + [3.0])
    [found] = least_error(lambda unknowns: unknowns[0] - results, 1)
    assert found == pytest.approx(0.2, abs=0.02)


def test_the_cpu_is_profiled_once_and_then_planned(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cpu_costs, "cache_dir", lambda: tmp_path)
    spec = Spec(
        model=str(tiny_model), devices=2, workload="32:8", layouts=("2A",), min_duration_s=5
    )
    [whole] = plan(spec, load_workload(spec)).layouts
    assert "Profiling" in capsys.readouterr().err
    [split] = plan(structs.replace(spec, layouts=("1P+1D",)), load_workload(spec)).layouts
    assert "Profiling" not in capsys.readouterr().err
    assert whole.valid and split.valid and split.stages.handoff_ms > 0
