"""An emulated split, written by `splitserve deploy`, whose parts find each other in Kubernetes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from deploy.targets.policies import resource
from harness.cli.main import main
from splitserve.runtime.api_key import KEY_VARIABLE
from tests.deploy.endpoint import stream, tokens, until
from tests.kubernetes.control_plane import Refused
from tests.kubernetes.stand_ins import Kubelet, add_node, workloads

NAMESPACE, MODEL, KEY = "serving", "llama3.1-8b", "the key"
PROMPT = list(range(10, 300))


@pytest.fixture(scope="module")
def kubelet(cluster, tmp_path_factory):
    out = tmp_path_factory.mktemp("written")
    flags = f"--model {MODEL} --device h100 --backend emulated --layout 1P+2D --workload 300:50"
    command = [Path(sys.executable).with_name("splitserve"), "deploy", *flags.split()]
    subprocess.run([*command, "--target", "kubernetes", "--out", out], check=True)
    add_node(cluster, "cpu")
    cluster.kubectl("create", "namespace", NAMESPACE)
    keys = {"key": f"another key\n{KEY}\n"}
    cluster.create(NAMESPACE, resource("v1", "Secret", "splitserve-api-key", stringData=keys))
    cluster.kubectl("apply", "-n", NAMESPACE, "-f", out / "kubernetes.yaml")
    [graph] = cluster.get(NAMESPACE, "dynamographdeployments")
    cluster.create(NAMESPACE, *workloads(graph))
    kubelet = Kubelet(cluster, NAMESPACE, out, tmp_path_factory.mktemp("pods"))
    kubelet.start()
    try:
        until(lambda: [each.is_ready for each in kubelet.running("frontend")] == [True], 240)
        yield kubelet
    finally:
        kubelet.stop()


@pytest.fixture
def url(kubelet):
    return f"http://127.0.0.1:{kubelet.running('frontend')[0].port}"


@pytest.fixture
def status(url, monkeypatch, capsys):
    """It has waited until the router uses all three workers."""
    monkeypatch.setenv(KEY_VARIABLE, KEY)

    def ask():
        assert main(["status", "--url", url, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    until(lambda: is_whole(ask()))
    return ask


def is_whole(status):
    router = status["router"] or {}
    in_use = router.get("prefill_workers"), router.get("decode_workers")
    return status["ready"] and in_use == (1, 2) and len(status["workers"]) == 3


def busy_decode_worker(cluster, kubelet, status):
    """By the worker's own entry in discovery."""
    [busy] = [each for each in status()["workers"][1:] if each["in_flight"]]
    entries = cluster.get(NAMESPACE, "dynamoworkermetadatas")
    [name] = [e["metadata"]["name"] for e in entries if str(busy["instance_id"]) in json.dumps(e)]
    return kubelet.containers[name]


def test_it_serves_a_split_to_those_who_have_a_key(kubelet, url, status, monkeypatch):
    assert len(tokens(url, MODEL, PROMPT, 20, KEY)) == 20
    prefill, *decodes = status()["workers"]
    assert prefill["role"] == "prefill" and any(each["kv_bytes_received"] for each in decodes)
    for container in kubelet.containers.values():
        assert container.passes("startup") and container.passes("liveness")
        assert container.restarts == 0
    monkeypatch.setenv(KEY_VARIABLE, "no key of theirs")
    assert main(["status", "--url", url]) == 2


def test_a_stream_outlives_a_killed_container_which_then_rejoins(cluster, kubelet, url, status):
    """Its successor in the pod has the same instance id, which no other discovery would give."""
    expected = tokens(url, MODEL, PROMPT, 1500, KEY)
    answer = stream(url, MODEL, PROMPT, 1500, KEY)
    first = [next(answer) for _ in range(3)]
    container = until(lambda: busy_decode_worker(cluster, kubelet, status))
    container.kill()
    assert [*first, *answer] == expected
    assert status()["router"]["migrations"] > 0
    until(lambda: container.restarts and container.is_ready and is_whole(status()))
    streams = [stream(url, MODEL, [n, *PROMPT], 300, KEY) for n in range(4)]
    assert [len(list(each)) for each in streams] == [300] * 4
    assert all(each["kv_bytes_received"] for each in status()["workers"][1:])


def test_an_eviction_takes_one_worker_at_a_time_and_cuts_no_stream(cluster, kubelet, url, status):
    def evict(container):
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{container.name}/eviction"
        eviction = resource("policy/v1", "Eviction", container.name)
        cluster.kubectl("create", "--raw", path, "-f", "-", given=eviction)

    budget = "pdb/splitserve-decode", "--for=jsonpath={.status.disruptionsAllowed}=1"
    cluster.kubectl("wait", "-n", NAMESPACE, *budget)
    moved = status()["router"]["migrations"]
    answer = stream(url, MODEL, PROMPT, 1500, KEY)
    first = [next(answer) for _ in range(3)]
    busy = busy_decode_worker(cluster, kubelet, status)
    [other] = set(kubelet.running("decode")) - {busy}
    evict(busy)
    with pytest.raises(Refused, match="disruption budget"):
        evict(other)
    assert len([*first, *answer]) == 1500
    until(lambda: busy.name not in kubelet.containers and is_whole(status()))
    assert status()["router"]["migrations"] == moved
