"""Where the kernel tables, read as they are, would give a wrong step."""

from dataclasses import replace

import numpy as np

from harness.plan.costs.layers.attention import Attention
from harness.plan.costs.layers.layer import Placement
from harness.plan.costs.steady import MeanRequest
from harness.plan.from_spec.machines import machine_for
from splitserve.config.spec import Spec
from splitserve.config.worker_shape import WorkerShape
from tests.harness.plan.costs.configs import published

REQUEST = MeanRequest.of(np.array([4000]), np.array([500]))


def model_of(name):
    return machine_for(Spec(model=published(name), device="b200", weights="nvfp4")).model


def attention_of(name):
    return next(layer for _, layer in model_of(name).hidden if isinstance(layer, Attention))


def test_drafts_cost_no_more_than_reading_the_kv_for_each():
    layer, place = attention_of("Qwen3.5-397B-A17B"), Placement(WorkerShape("b200", 2), "trtllm")
    plain, drafted = (layer.time(place._replace(num_drafts=n), REQUEST) for n in (0, 3))
    assert 1 <= drafted.context_token_ms / plain.context_token_ms <= 4


def test_a_norm_across_heads_takes_an_all_reduce_only_under_tp():
    layer = attention_of("MiniMax-M2.5")
    for tp, num_more in ((1, 0), (4, 3)):
        place = Placement(WorkerShape("b200", tp), "trtllm")
        across, within = (
            each.time(place, REQUEST) for each in (layer, replace(layer, norms_across_heads=False))
        )
        assert across.num_kernels - within.num_kernels == num_more
        assert (across.all_reduce_ms > within.all_reduce_ms).all() == (tp > 1)


def test_experts_get_the_fastest_engines_kernel():
    """For one token, two of the three tables timed a kernel that takes 44 us or more."""
    place = Placement(WorkerShape("b300", 8), "vllm")
    assert model_of("MiniMax-M3").experts.time(place, REQUEST).experts_ms[0] < 0.02
