from concurrent.futures import ThreadPoolExecutor

import numpy as np
from msgspec import structs

from harness.plan.api import plan
from harness.plan.costs import cpu_costs
from harness.plan.costs.steady import MeanRequest
from harness.plan.from_spec.machines import machine_for
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.policy.step_costs import StepWork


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

    def step_ms(backend):
        machine, layout = machine_for(structs.replace(spec, backend=backend)), parse_layout("2A")
        costs = machine.costs(layout, layout.decode, MeanRequest.of(np.array([32]), np.array([8])))
        return costs.step_ms(StepWork(num_decodes=1))

    assert step_ms("vllm") > step_ms("embedded") + 1
    assert "Profiling" not in capsys.readouterr().err


def test_layouts_planned_in_threads_share_one_profile(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cpu_costs, "cache_dir", lambda: tmp_path)
    machine = machine_for(Spec(model=str(tiny_model)))
    request = MeanRequest.of(np.array([32]), np.array([8]))
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(machine.limit_qps, [request, request])
    assert capsys.readouterr().err.count("Profiling") == 1
    assert first == second
