"""What a request's state takes of a worker's memory, on each engine."""

import pytest

from harness.plan.costs.token_budget import BatchLimits
from harness.plan.from_spec.questions import question_of
from harness.plan.from_spec.unplanned import unplanned_engine
from harness.plan.settings.chooser import EngineSettingsChooser
from splitserve.config.layout import Role, parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from tests.harness.plan.costs.configs import LLAMA, published, written

# Qwen3.5-35B-A3B has 30 layers with a state and 10 with KV.
LAYER_STATE_BYTES, LAYER_TOKEN_BYTES = 4 * 32 * 128 * 128 + 2 * 3 * 8192, 2 * 2 * 256 * 2


def chooser_of(name="Qwen3.5-35B-A3B", **keys):
    spec = Spec(model=published(name), device="b200", **keys)
    return EngineSettingsChooser(question_of(spec, None))


def engines_of(layout, name="Qwen3.5-35B-A3B", **keys):
    return [group.engine for group in chooser_of(name, **keys).groups(parse_layout(layout))]


def num_states(engine):
    held = engine.state_blocks * engine.block_size * 10 * LAYER_TOKEN_BYTES
    return held / (30 * LAYER_STATE_BYTES)


@pytest.mark.parametrize(
    ("backend", "keys", "count"),
    [
        ("trtllm", {}, 1),
        ("vllm", {}, 2),
        ("vllm", {"prefix_caching": False}, 1),
        ("sglang", {}, 5),
        ("sglang", {"prefix_caching": False, "engine": {"mamba_ssm_dtype": "bfloat16"}}, 0.51),
    ],
)
def test_a_request_holds_as_many_states_as_its_engine_keeps(backend, keys, count):
    [engine] = engines_of("1A", backend=backend, **keys)
    assert num_states(engine) == pytest.approx(count, rel=0.05)  # in whole blocks
    assert engine.max_batch_size * engine.state_blocks < engine.num_blocks
    assert engine.state_interval % engine.block_size == 0 < engine.state_interval


def test_vllms_blocks_grow_to_hold_a_state_and_are_alike_in_both_pools():
    [whole], [sliced] = engines_of("1A", backend="vllm"), engines_of("1Atp8", backend="vllm")
    assert 0 <= whole.block_size - LAYER_STATE_BYTES / LAYER_TOKEN_BYTES < 32
    assert sliced.block_size < whole.block_size / 3  # two KV heads cannot be sliced eight ways
    split = engines_of("1P+1Dtp8", backend="vllm")
    assert [engine.block_size for engine in split] == [whole.block_size] * 2


def test_they_grow_on_a_cpu_too_where_the_model_has_no_plan():
    spec = Spec(model=published("Qwen3.5-35B-A3B"), device="cpu", backend="vllm")
    size = unplanned_engine(spec, Role.AGGREGATED, None).block_size
    assert 0 <= size - LAYER_STATE_BYTES / LAYER_TOKEN_BYTES < 32


def test_states_that_are_set_aside_leave_room_for_the_longest_request():
    chooser = chooser_of(backend="sglang")
    [group] = chooser.groups(parse_layout("1A"))
    engine = chooser.with_limits(group, BatchLimits(8192, 4096)).engine
    left = engine.num_blocks - engine.max_batch_size * engine.state_blocks
    assert left * engine.block_size >= engine.max_seq_len == 262144
    with pytest.raises(BadInput, match="states of a batch of 4,096"):
        engines_of("1A", backend="sglang", max_batch_size=4096)


def test_given_blocks_must_hold_a_state_beside_the_longest_request():
    with pytest.raises(BadInput, match="give at least"):
        engines_of("1A", backend="emulated", kv_blocks=64, max_seq_len=1024)


@pytest.mark.parametrize(
    ("name", "size"), [("DeepSeek-V4-Flash", 256), ("MiniMax-M3", 128), ("GLM-5-FP8", 64)]
)
def test_each_sparse_kind_has_its_kernels_block_size(name, size):
    assert engines_of("1Atp8", name, backend="vllm")[0].block_size == size
    with pytest.raises(BadInput, match=f"attention of .* needs {size}"):
        engines_of("1Atp8", name, backend="vllm", block_size=32)


def test_compressed_attention_of_an_unknown_form_still_gets_what_its_kernels_need(tmp_path):
    spec = Spec(
        model=written(tmp_path, LLAMA | {"compress_ratios": [2]}), device="b200", backend="vllm"
    )
    engine = unplanned_engine(spec, Role.AGGREGATED, None)
    assert (engine.block_size, engine.kv_dtype) == (256, "fp8")


def test_prefix_caching_is_off_where_the_engine_has_none_for_the_model():
    [lacking], [having] = (
        engines_of("1Atp8", "MiniMax-M3", backend=each) for each in ("trtllm", "vllm")
    )
    assert having.prefix_caching and not lacking.prefix_caching
