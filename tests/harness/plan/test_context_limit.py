"""The longest request that is planned, and served."""

import json

import pytest
from msgspec import structs

from harness.plan.api import groups_for, plan_layout
from harness.plan.costs.gpus import GPUS
from harness.resolve import replan, resolve, resolve_as_planned
from harness.results import RESULTS_FILE, read_results
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import write_json
from tests.harness.mlperf.command import splitserve
from tests.harness.plan.costs.configs import DEEPSEEK
from tests.harness.plan.plans import QUICK, experts_folder, model_folder

CONTEXT = 262_144
ONE, SPLIT = parse_layout("1A"), parse_layout("1P+1D")
# Qwen3-32B's shape. In 16 bits its weights leave an H100 room for about 60,000 tokens.
LARGE = {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25600}
LARGE |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
TOKEN_BYTES = 2 * 64 * 8 * 128 * 2


@pytest.fixture
def spec_of(tmp_path):
    def make(config=(), device="h100", **keys):
        folder = model_folder(tmp_path, **{"max_position_embeddings": CONTEXT, **dict(config)})
        return Spec(model=str(folder), device=device, min_duration_s=20, **keys)

    return make


def written(folder, *words):
    outcome = splitserve("deploy", *words, "--target", "shell", "--out", folder / "out")
    assert outcome.code == 0, outcome.err
    groups = json.loads((folder / "out/deployment.json").read_text())["groups"]
    return [group["engine"] for group in groups]


@pytest.mark.parametrize("backend", ["trtllm", "vllm", "sglang", "embedded", "emulated"])
def test_a_context_that_fits_is_offered_whole_whatever_the_sample(spec_of, backend):
    spec = spec_of(backend=backend, workload="9000:20")
    assert resolve(spec, SPLIT, load_workload(spec)).max_seq_len == CONTEXT


@pytest.mark.parametrize("layout", ["1Adep8", "1Pdep8+1Dtep8"])
def test_experts_and_latents_get_their_context(spec_of, layout):
    config = DEEPSEEK | {"max_position_embeddings": CONTEXT, "num_key_value_heads": 128}
    assert resolve(spec_of(config, "b200", devices=16), parse_layout(layout)).max_seq_len == CONTEXT


@pytest.mark.parametrize("backend", ["trtllm", "vllm", "sglang"])
def test_a_context_that_does_not_fit_is_cut_to_what_a_smaller_pool_still_holds(spec_of, backend):
    deployment, notes = resolve_as_planned(spec_of(LARGE, backend=backend), SPLIT, None)
    pools = [group.engine.num_blocks * group.engine.block_size for group in deployment.groups]
    for group, pool in zip(deployment.groups, pools, strict=True):
        assert group.engine.max_seq_len * TOKEN_BYTES <= pool * TOKEN_BYTES - 2e9
    assert deployment.max_seq_len * TOKEN_BYTES > min(pools) * TOKEN_BYTES - 3e9
    assert any(f"{deployment.max_seq_len:,} tokens of the model's 262,144" in n for n in notes)


def test_only_the_user_may_fill_the_whole_predicted_pool(spec_of):
    spec = spec_of(LARGE, max_batch_size=8, max_num_tokens=512)
    [group] = groups_for(spec, ONE, None)
    pool = group.engine.num_blocks * group.engine.block_size
    filling = structs.replace(spec, workload=f"{pool - 100}:100")
    with pytest.raises(BadInput, match="the longest request"):
        groups_for(filling, ONE, load_workload(filling))
    insisting = structs.replace(filling, max_seq_len=pool)
    assert resolve(insisting, ONE, load_workload(insisting)).max_seq_len == pool


@pytest.mark.parametrize(
    ("backend", "is_whole"),
    [("trtllm", True), ("vllm", True), ("sglang", False), ("emulated", False)],
)
def test_windows_lengthen_the_limit_where_one_request_can_have_what_they_free(
    spec_of, backend, is_whole
):
    windows = {"sliding_window": 1024, "sliding_window_pattern": 16}
    spec = spec_of(LARGE | windows, backend=backend)
    [group] = groups_for(spec, ONE, None)
    engine = group.engine
    assert engine.num_blocks * engine.block_size < CONTEXT
    assert engine.max_seq_len == CONTEXT if is_whole else engine.max_seq_len < 60_000
    given = structs.replace(spec, max_seq_len=engine.max_seq_len)
    assert resolve(given, ONE).max_seq_len == engine.max_seq_len


def test_sglangs_tables_of_every_token_come_out_of_the_pool(spec_of):
    spec = spec_of(backend="sglang", max_batch_size=1024, max_num_tokens=2048)
    [whole], [short] = (
        groups_for(structs.replace(spec, max_seq_len=n), ONE, None) for n in (None, 2048)
    )
    lost_gb = (short.engine.kv_share - whole.engine.kv_share) * GPUS["h100"].memory_gb
    assert lost_gb == pytest.approx(2 * 4 * 1024 * CONTEXT / 1e9, rel=0.1)


def test_a_cpu_offers_the_context_as_far_as_its_blocks_go(tiny_model):
    spec = Spec(model=str(tiny_model))
    context = json.loads((tiny_model / "config.json").read_text())["max_position_embeddings"]
    assert resolve(spec, ONE).max_seq_len == context
    assert resolve(structs.replace(spec, kv_blocks=5), ONE).max_seq_len == 5 * 16


@pytest.mark.parametrize("command", ["plan --layout 1P+1D", "size --qps 2 --offer h100:2"])
def test_what_was_planned_is_deployed(tmp_path, command):
    (tmp_path / "model").mkdir()
    model = experts_folder(tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    flags = f"--model {model} --workload 500:50 --devices 2 {QUICK}"
    flags += " --device h100" * command.startswith("plan")
    assert splitserve(*command.split(), *flags.split(), "--out", tmp_path / "plan").code == 0
    planned = read_results(tmp_path / "plan").layouts[0].groups
    for group, engine in zip(planned, written(tmp_path, "--from", tmp_path / "plan"), strict=True):
        assert engine["max_seq_len"] == group.engine.max_seq_len > 100_000
        assert engine["num_blocks"] == group.engine.num_blocks


def test_stored_settings_with_a_short_limit_are_deployed_with_the_context(spec_of, tmp_path):
    flags = f"--model {spec_of().model} --device h100 --backend sglang --layout 1A {QUICK}"
    flags += " --workload 200:50 --max-seq-len 8192"
    assert splitserve("plan", *flags.split(), "--out", tmp_path / "plan").code == 0
    results = read_results(tmp_path / "plan")
    unpinned = structs.replace(results.spec, max_seq_len=None, workload="gone.csv")
    write_json(tmp_path / "old" / RESULTS_FILE, structs.replace(results, spec=unpinned))
    [engine], stored = (
        written(tmp_path, "--from", tmp_path / "old"),
        results.layouts[0].groups[0].engine,
    )
    assert (engine["max_seq_len"], engine["max_batch_size"]) == (CONTEXT, stored.max_batch_size)
    assert engine["kv_share"] < stored.kv_share and engine["num_blocks"] < stored.num_blocks
    assert written(tmp_path, "--from", tmp_path / "plan")[0]["max_seq_len"] == 8192


@pytest.mark.parametrize(("name", "limit"), [("cnndm", 2540 + 128), ("2540:128", 131_072)])
def test_only_a_run_of_mlperfs_set_has_its_exact_limit(name, limit):
    spec = Spec(model="llama3.1-8b", device="h200", workload=name)
    measured = resolve(spec, SPLIT, load_workload(spec), benchmark=True)
    assert measured.max_seq_len == limit
    assert resolve(spec, SPLIT, groups=measured.groups).groups == groups_for(
        structs.replace(spec, prefix_caching=False), SPLIT, load_workload(spec)
    )


def test_a_resplit_keeps_the_limit_or_says_how_to_start(spec_of):
    spec = spec_of(LARGE, devices=2, workload="500:50")
    running, _ = resolve_as_planned(spec, parse_layout("2A"), None)
    assert replan(spec, running, "1P+1D").max_seq_len == running.max_seq_len
    wide, _ = resolve_as_planned(spec, parse_layout("1Atp2"), None)
    with pytest.raises(BadInput, match=f"serve with --max-seq-len {running.max_seq_len}"):
        replan(spec, wide, "2A")


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"layer_types": ["linear_attention"] * 28}, CONTEXT),
        ({"hidden_size": None, "max_position_embeddings": None, "seq_length": 65_536}, 65_536),
    ],
)
def test_a_model_with_no_plan_gets_its_context_and_the_engines_own_budget(spec_of, config, context):
    spec = spec_of(config, backend="vllm", workload="60000:217")
    for group in plan_layout(spec, parse_layout("8P+8D")).groups:
        engine = group.engine
        assert group.costs is None and engine.engine_chooses_limits
        assert (engine.max_seq_len, engine.stream_interval) == (context, 1)
    [given] = groups_for(structs.replace(spec, max_num_tokens=4096), ONE, None)
    assert not given.engine.engine_chooses_limits and given.engine.max_num_tokens == 4096
