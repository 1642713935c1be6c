"""The one way in which serving commands get a layout's settings."""

import subprocess
import sys

import msgspec
import pytest

from harness.plan.api import plan_layout
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from tests.harness.mlperf.command import splitserve


def test_a_named_layout_gets_the_row_and_the_run_length_of_the_plan_command():
    """A run of a minute passes at a rate that MLPerf's ten minutes fail."""
    spec = Spec(model="llama2-70b", device="h200", workload="2000:100")
    planned = plan_layout(spec, parse_layout("2A"))
    flags = "--model llama2-70b --device h200 --workload 2000:100 --layout 2A --json"
    [row] = splitserve("plan", *flags.split()).document["layouts"]
    assert msgspec.json.decode(msgspec.json.encode(planned.row)) == row
    assert planned.groups == planned.row.groups
    assert planned.row.num_queries >= 0.95 * 600 * planned.row.qps


def test_a_layout_that_cannot_hold_the_model_is_refused():
    spec = Spec(model="llama2-70b", device="h100", weights="bf16")
    with pytest.raises(BadInput, match="does not fit"):
        plan_layout(spec, parse_layout("1A"))


def test_a_default_workload_that_does_not_suit_leaves_default_settings_and_a_note():
    spec = Spec(model="llama2-70b", device="h200", max_seq_len=512)
    planned = plan_layout(spec, parse_layout("1A"))
    assert planned.row is None and "default settings" in planned.notes[0]
    assert planned.groups[0].engine.max_seq_len == 512


def test_a_cpu_with_no_workload_or_bounds_is_not_simulated(tiny_model):
    code = f"""
import sys
from harness.plan.api import Spec, plan_layout
from splitserve.config.layout import parse_layout
planned = plan_layout(Spec(model={str(tiny_model)!r}), parse_layout("1A"))
assert planned.groups[0].costs and planned.row is None
assert "harness.plan.simulator.run" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
