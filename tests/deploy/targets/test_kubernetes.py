import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import msgspec
import pytest
import yaml

from deploy.backends.trtllm import engine_config
from deploy.targets.containers import CONFIG_DIR
from harness.resolve import resolve
from splitserve.config.deployment import Deployment, Network
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.runtime.api_key import KEY_VARIABLE
from splitserve.runtime.dynamo_settings import dynamo_environment
from splitserve.runtime.ports import reserve_port, reserve_system_port
from tests.deploy.deployments import AWKWARD, deployment_of
from tests.deploy.endpoint import tokens, until
from tests.deploy.nvidia import needs_ai_dynamo, parse_with_dynamo
from tests.deploy.targets.operator_types import Graph
from tests.deploy.targets.written import ENGINES, IMAGE, written

GPU = "nvidia.com/gpu"
PROBES = ("startupProbe", "livenessProbe", "readinessProbe")


def resources(deployment, folder, **options):
    file = written(deployment, "kubernetes", folder, **options) / "kubernetes.yaml"
    return {each["kind"]: each for each in yaml.safe_load_all(file.read_text())}


def applied(deployment, folder, **options):
    """The graph, its components by name, the ConfigMap and the network policy."""
    found = resources(deployment, folder, **options)
    graph = msgspec.convert(found["DynamoGraphDeployment"], Graph)
    components = {each.name: each for each in graph.spec.components}
    return graph, components, found["ConfigMap"], found["NetworkPolicy"]


def environment_of(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def mounts_of(component):
    """By path: the mount, and its volume."""
    volumes = {volume["name"]: volume for volume in component.pod["volumes"]}
    mounts = component.main["volumeMounts"]
    return {each["mountPath"]: each | volumes[each["name"]] for each in mounts}


def as_the_kubelet_expands(word):
    return re.sub(r"\$\$|\$\(\w+\)", lambda match: "$" if match[0] == "$$" else "expanded", word)


def test_it_agrees_with_nvidias_example(tmp_path, test_data):
    text = (test_data / "dgd-trtllm-disagg-v1beta1.example.yaml").read_text()
    example = msgspec.convert(yaml.safe_load(text), Graph)
    _, ours, _, _ = applied(deployment_of("1P+1D"), tmp_path)
    assert len(example.spec.components) == 3
    for theirs in example.spec.components:
        component = ours[theirs.name.lower()]
        assert (component.type, component.replicas) == (theirs.type, theirs.replicas)
        limits = theirs.main.get("resources", {}).get("limits", {})
        assert component.main["resources"]["limits"].get(GPU) == limits.get(GPU)
        secrets = (each.main["envFrom"][0]["secretRef"]["name"] for each in (component, theirs))
        assert len(set(secrets)) == 1
        if theirs.type != "frontend":
            assert component.main["image"] == theirs.main["image"]
            assert (component.main["command"] + component.main["args"])[:3] == theirs.main[
                "command"
            ]


@needs_ai_dynamo
@pytest.mark.parametrize("layout", ["8A", "2P+3Dtp2", "2P+6A"])
def test_each_pool_gets_its_gpus_its_settings_and_a_command_that_dynamo_reads(tmp_path, layout):
    deployment = deployment_of(layout, model=AWKWARD, checkpoint=f"/models/{AWKWARD}")
    _, components, config, _ = applied(deployment, tmp_path)
    for group in deployment.groups:
        component = components[group.pool.role]
        assert component.replicas == group.pool.count
        assert component.main["resources"]["limits"][GPU] == str(group.pool.tp)
        parsed = parse_with_dynamo(
            [as_the_kubelet_expands(word) for word in component.main["args"]]
        )
        assert parsed.served_model_name == AWKWARD
        mounted = mounts_of(component)
        assert mounted[parsed.model]["hostPath"]["path"] == deployment.checkpoint
        folder, _, name = parsed.extra_engine_args.rpartition("/")
        assert mounted[folder]["configMap"]["name"] == config["metadata"]["name"]
        assert yaml.safe_load(config["data"][name]) == engine_config(deployment, group)
    stored = msgspec.json.decode(config["data"]["deployment.json"], type=Deployment)
    assert (stored.model, stored.groups) == (AWKWARD, deployment.groups)


def test_other_pods_reach_only_the_frontend_which_has_the_key(tmp_path):
    _, components, _, policy = applied(deployment_of("3P+5D"), tmp_path)
    [frontend] = components["frontend"].pod["containers"]
    [key] = [each for each in frontend["env"] if each["name"] == KEY_VARIABLE]
    secret = {"name": "splitserve-api-key", "key": "key", "optional": False}
    assert key["valueFrom"]["secretKeyRef"] == secret
    assert json.dumps([each.pod for each in components.values()]).count(secret["name"]) == 1
    assert "127.0.0.1:8000/" in frontend["readinessProbe"]["exec"]["command"][-1]
    selected = policy["spec"]["podSelector"]["matchLabels"]
    assert all(
        selected.items() < c.pod_template["metadata"]["labels"].items() for c in components.values()
    )
    from_anywhere = [rule for rule in policy["spec"]["ingress"] if "from" not in rule]
    assert from_anywhere == [{"ports": [{"port": 8000}]}]


def test_without_auth_the_key_is_optional(tmp_path):
    deployment = deployment_of("8A", network=Network(no_auth=True), router="dynamo")
    _, components, config, _ = applied(deployment, tmp_path)
    assert set(components) == {"frontend", "aggregated"}
    [frontend] = components["frontend"].pod["containers"]
    assert frontend["image"] == IMAGE
    assert "127.0.0.1:8000/" in frontend["livenessProbe"]["exec"]["command"][-1]
    [key] = [each for each in frontend["env"] if each["name"] == KEY_VARIABLE]
    assert key["valueFrom"]["secretKeyRef"]["optional"]  # and checked if it is there
    assert '"host": "0.0.0.0"' in config["data"]["deployment.json"]


def test_our_pods_pass_their_probes_and_the_frontend_outlives_a_slow_load(tmp_path):
    """The containers' own commands, with the operator's variables but discovery in files."""
    spec = Spec(model="llama3.1-8b", device="h100", backend="emulated")
    _, components, _, _ = applied(resolve(spec, parse_layout("1A")), tmp_path)
    settings = tmp_path / "deployment.json"
    model = str(tmp_path / "emulated-model")
    environment = os.environ | dynamo_environment(Network(), tmp_path / "discovery")
    environment |= {"DYN_NAMESPACE": "default-splitserve", "DYN_HEALTH_CHECK_ENABLED": "false"}
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(reserve_port()).getsockname()[1]
        stored = json.loads(settings.read_text())
        # To us a name is not loopback, so this needs a key; the resolver reads it as 127.0.0.1.
        stored["network"] |= {"host": "127.1", "port": port}
        settings.write_text(json.dumps(stored | {"checkpoint": model}))
        environment[KEY_VARIABLE] = "a key\nthe key\n"

        def here(words):
            ported = (
                w.replace("8000", str(port)) if w != "python3" else sys.executable for w in words
            )
            return [sys.executable, *(word.replace(CONFIG_DIR, str(tmp_path)) for word in ported)]

        def start(name, **added):
            command = here(components[name].main["args"])
            process = stack.enter_context(subprocess.Popen(command, env=environment | added))
            stack.callback(process.terminate)

        def passes(probe):
            return not subprocess.run(
                here(probe["exec"]["command"][1:]), env=environment, capture_output=True
            ).returncode

        frontend = components["frontend"].main
        start("frontend", DYN_NAMESPACE_PREFIX="default-splitserve")
        until(lambda: passes(frontend["startupProbe"]))
        assert passes(frontend["livenessProbe"]) and not passes(frontend["readinessProbe"])
        system_ports = []
        for name in ("router", "aggregated"):
            system_ports.append(stack.enter_context(reserve_system_port()).getsockname()[1])
            start(
                name,
                DYN_SYSTEM_PORT=str(system_ports[-1]),
                DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS='["generate"]',
                DYN_NAMESPACE_WORKER_SUFFIX="1a2b3c",
            )
        until(lambda: passes(frontend["readinessProbe"]))
        for name, system_port in zip(("router", "aggregated"), system_ports, strict=True):
            for probe in PROBES:
                path = components[name].main[probe]["httpGet"]["path"]
                with urlopen(f"http://127.0.0.1:{system_port}{path}") as answer:
                    assert answer.status == 200
        assert len(tokens(f"http://127.0.0.1:{port}", spec.model, [7] * 20, 3, "the key")) == 3


def test_other_settings_get_another_config_map_so_that_pods_are_replaced(tmp_path):
    def name(size):
        deployment = deployment_of("8A", engine={"max_batch_size": size})
        return applied(deployment, tmp_path)[2]["metadata"]["name"]

    assert name(64) == name(64) != name(65)


@pytest.mark.parametrize(
    ("network", "flag"),
    [
        (Network(etcd="http://127.0.0.1:2379"), "--etcd"),
        (Network(port=9000), "--port"),
        (Network(namespace="prod-"), "--namespace"),
        (Network(namespace="a" * 36), "--namespace"),
    ],
)
def test_what_the_operator_decides_is_refused(tmp_path, network, flag):
    with pytest.raises(BadInput, match=flag):
        applied(deployment_of("8A", network=network), tmp_path)


@pytest.mark.parametrize("engine", ENGINES)
def test_every_container_has_resources_and_probes_and_its_pod_time_to_drain(tmp_path, engine):
    deployment = deployment_of("2P+3Dtp2", backend=engine)
    graph, components, _, _ = applied(deployment, tmp_path)
    assert graph.spec.backend_framework == engine
    for component in components.values():
        assert component.pod["restartPolicy"] == "Always"
        assert component.pod["terminationGracePeriodSeconds"] > deployment.deadlines.drain_s + 5
        for container in component.pod["containers"]:
            assert all(probe in container for probe in PROBES)
            requests, limits = (container["resources"][key] for key in ("requests", "limits"))
            assert 0 < int(requests["cpu"]) <= int(limits["cpu"])
            assert 0 < gib(requests["memory"]) < gib(limits["memory"])
    decode = components["decode"]
    assert decode.main["args"][:2] == ["-m", f"dynamo.{engine}"]
    host_copy_gib = 2 * 100e9 / 2**30
    assert gib(decode.main["resources"]["limits"]["memory"]) > host_copy_gib + gib(
        decode.shared_memory_size
    )
    for probe in (decode.main[name] for name in PROBES[1:]):  # a queue can fail a canary
        assert probe["periodSeconds"] * probe["failureThreshold"] == deployment.deadlines.hung_s
    assert all("deploy.watchdog" in components[n].main["args"] for n in ("frontend", "router"))
    environment = environment_of(decode.main)
    assert environment["DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS"] == "30"
    assert not {"127.0.0.1", "lo"} & set(environment.values())  # other pods must reach it


def gib(quantity):
    return int(quantity.removesuffix("Gi"))


@pytest.mark.parametrize(
    ("layout", "with_rdma"),
    [("8A", set()), ("1Adep16", {"aggregated"}), ("3P+5D", {"prefill", "decode"})],
)
def test_the_only_privilege_is_to_pin_memory_for_rdma(tmp_path, layout, with_rdma):
    for name, each in applied(deployment_of(layout), tmp_path)[1].items():
        context = each.main.get("securityContext", {})
        added, user = context.get("capabilities", {}).get("add"), context.get("runAsUser")
        assert (added, user) == ((["IPC_LOCK"], 0) if name in with_rdma else (None, None))
        assert "hostPID" not in each.pod


@pytest.mark.parametrize("no_auth", [False, True])
def test_prometheus_alone_is_let_in_to_the_metrics_and_has_a_key(tmp_path, no_auth):
    deployment = deployment_of("3P+5D", network=Network(no_auth=no_auth))
    policy = applied(deployment, tmp_path, monitoring_namespace="watch")[3]
    monitor, opening = yaml.safe_load_all((tmp_path / "monitoring.yaml").read_text())
    assert (
        monitor["spec"]["selector"]
        == opening["spec"]["podSelector"]
        == policy["spec"]["podSelector"]
    )
    has_key = {e["port"]: "authorization" in e for e in monitor["spec"]["podMetricsEndpoints"]}
    assert has_key == {"http": not no_auth, "system": False}
    [rule] = opening["spec"]["ingress"]
    [peer] = rule["from"]  # as two peers, either selector would be enough
    assert rule["ports"] == [{"port": 9090}] and "podSelector" in peer
    assert peer["namespaceSelector"] == {"matchLabels": {"kubernetes.io/metadata.name": "watch"}}


def test_a_hub_id_is_downloaded_to_one_volume_before_a_worker_starts(tmp_path):
    deployment = deployment_of("3P+5D")
    claim = resources(deployment, tmp_path, storage_class="nfs")["PersistentVolumeClaim"]
    assert claim["spec"]["storageClassName"] == "nfs"
    assert gib(claim["spec"]["resources"]["requests"]["storage"]) > 40
    for name, component in applied(deployment, tmp_path)[1].items():
        mount = mounts_of(component)[environment_of(component.main)["HF_HOME"].rpartition("/")[0]]
        assert mount["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        first = [each["args"][-1] for each in component.pod.get("initContainers", ())]
        assert first == ([] if name in ("frontend", "router") else [deployment.checkpoint])
        for words in (each["args"] for each in component.pod.get("initContainers", ())):
            own = component.main["args"]
            assert own[own.index("--model-path") + 1] == words[words.index("--link") + 1]


def test_each_download_leaves_one_link_to_the_folder(tmp_path, tiny_model):
    link = tmp_path / "checkpoints/owner/name"
    for _ in range(2):
        words = ["-m", "deploy.targets.download", "--link", link, tiny_model]
        printed = subprocess.check_output([sys.executable, *words], text=True)
        assert link.resolve() == Path(printed.strip()) == tiny_model.resolve()


@pytest.mark.parametrize(("layout", "machines"), [("2Ptp4+3Dtp4", 5), ("2Ptp4+3Dtp2", None)])
def test_a_split_across_a_rack_gets_its_nvlink(tmp_path, layout, machines):
    deployment = deployment_of(layout, device="gb200", num_devices=72)
    domain = resources(deployment, tmp_path).get("ComputeDomain")
    assert (domain and domain["spec"]["numNodes"]) == machines


def test_an_existing_claim_holds_the_download_or_the_folder(tmp_path):
    assert "PersistentVolumeClaim" not in resources(
        deployment_of("8A"), tmp_path, weights_claim="a"
    )
    deployment = deployment_of("8A", checkpoint="/models/llama")
    components = applied(deployment, tmp_path, weights_claim="a")[1]
    mount = mounts_of(components["aggregated"])["/model"]
    assert (mount["persistentVolumeClaim"], mount["subPath"]) == (
        {"claimName": "a"},
        "models/llama",
    )


@pytest.mark.parametrize("nats", [None, "nats://nats:4222"])
def test_replicas_multiply_the_pods_and_replace_none(tmp_path, nats):
    def components(replicas):
        deployment = deployment_of("2P+3Dtp2", replicas=replicas, network=Network(nats=nats))
        return applied(deployment, tmp_path)[1]

    one, three = components(1), components(3)
    counts = {name: each.replicas for name, each in three.items()}
    assert counts == {"frontend": 3, "router": 3, "prefill": 6, "decode": 9}
    assert all(one[name].pod_template == three[name].pod_template for name in one)


def test_frontends_and_routers_can_outnumber_the_replicas(tmp_path):
    network = Network(nats="nats://nats:4222", frontends=4, routers=3)
    components = applied(deployment_of("1A", replicas=2, network=network), tmp_path)[1]
    assert (components["frontend"].replicas, components["router"].replicas) == (4, 3)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("device", "layout", "machines", "gpus", "in_rack"),
    [
        ("h200", "1Ptep8+1Ddep16", 2, 8, None),
        ("h200", "1Ptep8+1Ddep12", 2, 6, None),
        ("gb200", "2Pdep4+1Ddep32", 8, 4, 10),
        ("gb200", "2Ptep2+1Dtep8", 2, 4, 2),
    ],
)
def test_a_large_worker_spans_machines(tmp_path, engine, device, layout, machines, gpus, in_rack):
    deployment = deployment_of(layout, backend=engine, device=device, num_devices=72)
    components = applied(deployment, tmp_path, worker_resources={"rdma/ib": "1"})[1]
    prefill, decode = components["prefill"], components["decode"]
    assert (prefill.multinode, decode.multinode.node_count) == (None, machines)
    limits = decode.main["resources"]["limits"]
    assert (limits[GPU], limits["rdma/ib"]) == (str(gpus), "1")
    domain = resources(deployment, tmp_path).get("ComputeDomain")
    assert (domain and domain["spec"]["numNodes"]) == in_rack
    if domain:
        [claim] = decode.pod["resourceClaims"]
        template = domain["spec"]["channel"]["resourceClaimTemplate"]
        assert claim["resourceClaimTemplateName"] == template["name"]
        assert decode.main["resources"]["claims"] == [{"name": claim["name"]}]


@pytest.mark.parametrize("name", ["a;id", "it's", "$(id)"])
def test_across_machines_a_name_that_a_shell_would_read_is_refused(tmp_path, name):
    with pytest.raises(BadInput, match="through a shell"):
        applied(deployment_of("1Adep16", model=name), tmp_path)
