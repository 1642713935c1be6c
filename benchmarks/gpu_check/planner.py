"""What the planner knows of a GPU: its datasheet, and the step times that it predicts."""

import importlib.util

from benchmarks.gpu_check.results import Ceilings, Results
from harness.plan.costs.gpus import GPUS
from splitserve.config.spec import Device, Spec

# By the driver's name. PCIe and NVL boards have other figures, and match none of these.
DEVICES: dict[str, Device] = {
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H200": "h200",
    "NVIDIA B200": "b200",
    "NVIDIA GB200": "gb200",
    "NVIDIA L40S": "l40s",
    "NVIDIA A100-SXM4-80GB": "a100",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": "rtx-pro-6000",
}


def add_planner_figures(results: Results) -> None:
    if (device := DEVICES.get(results.gpu or "")) is None:
        return
    results.datasheet = Ceilings(GPUS[device].memory_gb_per_s, GPUS[device].tflops["bf16"])
    if importlib.util.find_spec("aiconfigurator_core") is None:
        return
    from harness.plan.api import groups_for
    from splitserve.config.layout import parse_layout

    spec = Spec(model="llama3.1-8b", device=device, devices=1, backend="embedded")
    costs = groups_for(spec, parse_layout("1A"), None)[0].costs
    assert costs
    for step in results.steps:
        step.predicted_ms = costs.step_ms(step.work)
