"""What the rest of the harness asks of the planner. Only `plan` and `predict` load numba."""

import os

from harness.models import config_of
from harness.plan.machines import machine_for
from harness.plan.settings import Sizer, unplanned_groups
from harness.workload.workload import Workload
from splitserve.deployment import WorkerGroup
from splitserve.layout import Layout, parse_layout
from splitserve.model_config import UnsupportedModel
from splitserve.spec import Spec


def device_count(spec: Spec) -> int:
    if spec.devices:
        return spec.devices
    if spec.device == "cpu":
        return len(os.sched_getaffinity(0))
    return max((parse_layout(text).num_devices for text in spec.layouts), default=8)


def groups_for(spec: Spec, layout: Layout, workload: Workload | None) -> tuple[WorkerGroup, ...]:
    """Settings and costs for a layout, with no simulation. A CPU is profiled the first time."""
    try:
        machine = machine_for(spec)
    except UnsupportedModel:
        if spec.resolved_backend != "trtllm":
            raise
        return unplanned_groups(spec, layout, workload, _context_of(spec))
    return Sizer(spec, machine, workload).groups(layout)


def _context_of(spec: Spec) -> int | None:
    try:
        return config_of(spec).max_position_embeddings
    except UnsupportedModel:
        return None
