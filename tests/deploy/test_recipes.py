"""What we write for a published recipe's layout is the recipe's, or differs for a stated reason."""

import contextlib
import json
import tomllib
from pathlib import Path

import pytest

from deploy import processes
from deploy.backends.engine_keys import flatten
from deploy.backends.trtllm import engine_config
from harness.resolve import resolve
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.harness.plan.costs.configs import LLAMA, written

FACTS = tomllib.loads(Path(__file__).with_name("recipes.toml").read_text())
# Compared in every recipe, also where it leaves them to the engine.
SETTINGS = {
    "trtllm": "moe_config.backend kv_cache_config.dtype kv_cache_config.tokens_per_block "
    "cache_transceiver_config.kv_cache_bounce_size_mb",
    "vllm": "all2all-backend block-size kv-cache-dtype enable-cumem-allocator",
    "sglang": "moe-a2a-backend deepep-mode moe-runner-backend moe-dense-tp-size enable-dp-lm-head "
    "page-size kv-cache-dtype SGLANG_MOONCAKE_CUSTOM_MEM_POOL NCCL_MNNVL_ENABLE "
    "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK",
}
MEMORY = ("free_gpu_memory_fraction", "gpu-memory-utilization", "mem-fraction-static")
# Values that say what the engine does anyway.
DEFAULTS = {"kv_cache_config.tokens_per_block": 32, "kv-cache-dtype": "auto"}
QWEN3_32B = LLAMA | {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25600}
QWEN3_32B |= {"head_dim": 128, "vocab_size": 151936}


def deployment_for(recipe, test_data, folder):
    keys = dict(recipe["spec"])
    layout, is_mlperf = keys.pop("layout"), "scenario" in keys
    if keys["model"] == "Qwen3-32B":
        keys["model"] = written(folder, QWEN3_32B)
    elif not is_mlperf:
        keys["model"] = str(test_data / "serving/configs" / keys["model"])
    spec = Spec(**keys, layouts=(layout,))
    workload = load_workload(spec) if spec.workload else None
    return resolve(spec, parse_layout(layout), workload, benchmark=is_mlperf)


def settings_of(deployment, worker):
    if deployment.backend == "trtllm":
        return dict(flatten(engine_config(deployment, worker.group)))
    words, settings = worker.arguments, dict(worker.environment)
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--"):
            settings[word[2:]] = "true" if following.startswith("--") else following
    for key, text in settings.items():
        with contextlib.suppress(ValueError):
            settings[key] = json.loads(text)
    return settings


def differences(ours, theirs, backend):
    """To leave more memory free than a recipe does is no difference."""
    found = {}
    for key in {*SETTINGS[backend].split(), *theirs}:
        mine, published = (each.get(key, DEFAULTS.get(key, "unset")) for each in (ours, theirs))
        if mine > published + 0.005 if key.endswith(MEMORY) else mine != published:
            found[key] = pytest.approx(mine, abs=0.02) if key.endswith(MEMORY) else mine
    return found


@pytest.mark.parametrize("recipe", FACTS["recipe"], ids=lambda recipe: recipe["source"])
def test_each_difference_from_a_recipe_has_a_reason(recipe, test_data, tmp_path):
    deployment = deployment_for(recipe, test_data, tmp_path)
    for worker in processes.pools(deployment, "."):
        theirs = dict(recipe[worker.name])
        stated = {key: value for key, (value, _) in theirs.pop("ours", {}).items()}
        assert differences(settings_of(deployment, worker), theirs, deployment.backend) == stated


def test_the_reasons_are_those_that_are_given():
    pools = (pool for recipe in FACTS["recipe"] for pool in recipe.values() if "ours" in pool)
    assert {why for pool in pools for _, why in pool["ours"].values()} == set(FACTS["reasons"])
