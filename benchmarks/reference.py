"""The reference machine, emulated: 8 RTX PRO 6000 serving Llama-2-70B."""

import contextlib

import msgspec

from harness.plan.api import plan
from splitserve.config.spec import Spec
from tests.serving.cluster import cluster

REFERENCE = Spec(
    model="llama2-70b",
    device="rtx-pro-6000",
    devices=8,
    backend="emulated",
    workload="openorca",
    stream_interval=50,
)


def planned(layout, workload, spec=REFERENCE):
    """The layout's best valid rate in a run of MLPerf's length, and its settings."""
    [result] = plan(msgspec.structs.replace(spec, layouts=(layout,)), workload).layouts
    return result


@contextlib.contextmanager
def emulated(result, **keys):
    keys = {name: getattr(REFERENCE, name) for name in ("device", "devices", "backend")} | keys
    with cluster(
        REFERENCE.model, result.layout, groups=result.groups, benchmark=True, **keys
    ) as up:
        yield up
