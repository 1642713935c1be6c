import os

import numpy as np
import pytest
from msgspec import structs

from harness.plan.api import groups_for
from harness.plan.costs.cpu_costs import cheap_stream_interval
from harness.plan.costs.steady import MeanRequest
from harness.plan.from_spec.questions import question_of
from harness.plan.settings.chooser import EngineSettingsChooser
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.policy.step_costs import StepCosts


@pytest.mark.parametrize(("token_ms", "interval"), [(0.01, 8), (0.6, 3), (10, 1)])
def test_the_faster_the_kernels_the_more_tokens_share_a_chunk(token_ms, interval):
    kernels = StepCosts(
        token_counts=(1, 256),
        dense_ms=(token_ms, 256 * token_ms),
        pair_ms=0.0,
        context_token_ms=0.0,
        request_ms=0.0,
        transfer_base_ms=0.0,
        transfer_token_ms=0.0,
    )
    assert (
        cheap_stream_interval(kernels, MeanRequest.of(np.array([64]), np.array([16]))) == interval
    )


def test_chunks_grow_only_for_a_workload_on_every_core_and_are_priced_so(tiny_model):
    spec = Spec(model=str(tiny_model), workload="32:8")
    num_cores = len(os.sched_getaffinity(0))

    def group(**keys):
        changed = structs.replace(spec, **keys)
        workload = load_workload(changed) if changed.workload else None
        return groups_for(changed, parse_layout("1A"), workload)[0]

    chosen, given = group(), group(stream_interval=1)
    assert (chosen.engine.stream_interval, given.engine.stream_interval) == (8, 1)
    assert chosen.costs == group(stream_interval=8).costs != given.costs
    assert group(workload=None).engine.stream_interval == 1
    if num_cores > 1:
        assert group(devices=num_cores - 1).engine.stream_interval == 1


def test_the_embedded_engine_is_planned_no_step_beyond_its_profile(tiny_model):
    spec = Spec(model=str(tiny_model), workload="200:2", scenario="offline")
    [group] = groups_for(spec, parse_layout("1A"), load_workload(spec))
    assert (
        EngineSettingsChooser(question_of(spec, None)).budgets(group.pool)[-1]
        == group.costs.token_counts[-1]
    )
