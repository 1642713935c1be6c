"""The size and the speed of the tier of host memory."""

import pytest

from harness.plan.from_spec.questions import question_of
from harness.plan.settings.chooser import EngineSettingsChooser
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.harness.plan.costs.configs import DEEPSEEK, written

LLAMA_KV_BYTES = 2 * 80 * 8 * 128  # a token's, in fp8


def groups_of(layout, model="llama2-70b", device="h200", **keys):
    spec = Spec(model=model, device=device, host_cache_gb=100, **keys)
    return EngineSettingsChooser(question_of(spec, None)).groups(parse_layout(layout))


def host_tokens(group):
    return group.engine.host_blocks * group.engine.block_size


def test_each_gpu_of_a_worker_adds_its_host_memory_unless_it_holds_a_copy(tmp_path):
    [sliced] = groups_of("1Atp4")
    assert host_tokens(sliced) == pytest.approx(4 * 100e9 / LLAMA_KV_BYTES, rel=1e-4)
    model = written(tmp_path, DEEPSEEK)
    [copied], [ranks] = groups_of("1Atp8", model), groups_of("1Adep8", model)
    assert host_tokens(copied) == pytest.approx(100e9 / (61 * 576), rel=1e-4)
    assert host_tokens(ranks) == 8 * host_tokens(copied)


def test_a_load_from_the_host_goes_at_the_speed_of_the_gpus_link():
    def gb_per_s(device):
        [group] = groups_of("1A", device=device)
        return LLAMA_KV_BYTES / group.costs.host_token_ms / 1e6

    assert 40 < gb_per_s("h200") < 64 < 128 < gb_per_s("gb200") < 225


def test_a_pool_that_computes_no_prompt_has_no_host_tier():
    prefill, decode = groups_of("1P+1D")
    assert prefill.engine.host_cache_gb == 100
    assert (decode.engine.host_cache_gb, decode.engine.host_blocks) == (0, 0)
