"""What `--prefix-caching` tells NVIDIA's engines. `tests/vllm` has the real parsers read it."""

import json

import pytest
import yaml

from deploy import processes
from deploy.backends import BACKENDS
from harness.cli.main import main
from harness.plan.api import groups_for
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.deploy.deployments import deployment_of

KEYS_OFF = {
    "trtllm": {"kv_cache_config": {"enable_block_reuse": False}},
    "vllm": {"no-enable-prefix-caching": True},
    "sglang": {"disable_radix_cache": True},
}


def told(backend, layout, is_on, extra=None, **changes):
    """For each pool: whether its engine caches, and whether it publishes KV events."""
    engine = {"prefix_caching": is_on, "extra": extra or {}}
    deployment, found = deployment_of(layout, backend=backend, engine=engine, **changes), []
    for process in processes.pools(deployment, "."):
        words = process.arguments
        if backend == "trtllm":
            [text] = BACKENDS[backend].config_files(deployment, process.group).values()
            caches = yaml.safe_load(text)["kv_cache_config"]["enable_block_reuse"]
        elif backend == "vllm":
            caches = "--enable-prefix-caching" in words
            assert caches != ("--no-enable-prefix-caching" in words)
        else:
            caches = "--disable-radix-cache" not in words
        found.append((caches, bool({"--publish-kv-events", "--kv-events-config"} & set(words))))
    return found


@pytest.mark.parametrize("backend", KEYS_OFF)
def test_an_engine_caches_when_told_and_publishes_to_a_router_that_reads_it(backend):
    assert told(backend, "2A", True) == [(True, True)]
    assert told(backend, "2A", True, benchmark=True) == [(True, True)]
    assert told(backend, "2A", True, router="dynamo", stock_mode="kv") == [(True, True)]
    assert told(backend, "2A", True, router="dynamo") == [(True, False)]
    assert told(backend, "2A", False) == [(False, False)]
    assert told(backend, "2A", True, KEYS_OFF[backend]) == [(False, False)]


@pytest.mark.parametrize("backend", KEYS_OFF)
def test_both_pools_of_a_split_cache_but_for_sglangs_decode(backend):
    on_decode = backend != "sglang"
    assert told(backend, "1P+1D", True) == [(True, True), (on_decode, on_decode)]


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_every_rank_publishes_on_a_loopback_port_of_its_own(backend):
    engine = {"prefix_caching": True}
    deployment = deployment_of("2Adep4", backend=backend, engine=engine, replicas=2)
    ports = []
    for worker in processes.workers(deployment, "."):
        options = dict(zip(worker.arguments, worker.arguments[1:], strict=False))
        host, _, first = json.loads(options["--kv-events-config"])["endpoint"].rpartition(":")
        assert host == "tcp://[::ffff:127.0.0.1]"
        ports += range(int(first), int(first) + 4)
        if backend == "vllm":
            other, count = int(worker.environment["VLLM_NIXL_SIDE_CHANNEL_PORT"]), 4
        else:
            other, count = int(options["--dist-init-addr"].rpartition(":")[2]), 7
        ports += range(other, other + count)
    assert len(set(ports)) == len(ports) == 4 * (4 + count)


@pytest.mark.parametrize("backend", KEYS_OFF)
def test_an_engine_key_that_turns_caching_off_turns_it_off_in_the_plan(backend):
    spec = Spec(model="llama3.1-8b", device="h100", backend=backend, engine=KEYS_OFF[backend])
    [group] = groups_for(spec, parse_layout("1A"), None)
    assert not group.engine.prefix_caching


@pytest.mark.parametrize(
    ("flag", "key"), [("--prefix-caching", "false"), ("--no-prefix-caching", "true")]
)
def test_an_engine_key_against_the_flag_is_refused(flag, key, capsys):
    usual = ["serve", "--model", "llama3.1-8b", "--backend", "vllm"]
    assert main([*usual, flag, "--engine", f"enable_prefix_caching={key}"]) == 2
    assert f"the opposite of {flag}" in capsys.readouterr().err
