import contextlib
import os
import re
import subprocess
import sys
from urllib.request import urlopen

import msgspec
import pytest
import yaml

from deploy.backends.trtllm import engine_config
from deploy.targets.containers import CONFIG_DIR
from deploy.targets.image import EMULATED_MODEL_DIR
from harness.resolve import resolve
from splitserve.config.deployment import Deployment, Network
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.runtime.dynamo_settings import dynamo_environment
from splitserve.runtime.ports import reserve_port, reserve_system_port
from tests.deploy.deployments import AWKWARD, deployment_of
from tests.deploy.endpoint import tokens, until
from tests.deploy.nvidia import needs_ai_dynamo, parse_with_dynamo
from tests.deploy.targets.operator_types import Graph
from tests.deploy.targets.written import IMAGE, written


def applied(deployment, folder):
    """The graph, its components by name, the ConfigMap and the network policy."""
    text = (written(deployment, "kubernetes", folder) / "kubernetes.yaml").read_text()
    graph, config, policy = yaml.safe_load_all(text)
    graph = msgspec.convert(graph, Graph)
    return graph, {each.name: each for each in graph.spec.components}, config, policy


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
        assert component.main.resources == theirs.main.resources
        secrets = (each.main.env_from[0]["secretRef"].name for each in (component, theirs))
        assert len(set(secrets)) == 1
        if theirs.type != "frontend":
            assert component.main.image == theirs.main.image
            assert (component.main.command + component.main.args)[:3] == theirs.main.command


@needs_ai_dynamo
@pytest.mark.parametrize("layout", ["8A", "2P+3Dtp2", "2P+6A"])
def test_each_pool_gets_its_gpus_its_settings_and_a_command_that_dynamo_reads(tmp_path, layout):
    deployment = deployment_of(layout, model=AWKWARD, checkpoint=f"/models/{AWKWARD}")
    _, components, config, _ = applied(deployment, tmp_path)
    for group in deployment.groups:
        component = components[group.pool.role]
        assert component.replicas == group.pool.count
        assert component.main.resources == {"limits": {"nvidia.com/gpu": str(group.pool.tp)}}
        parsed = parse_with_dynamo([as_the_kubelet_expands(word) for word in component.main.args])
        assert parsed.served_model_name == AWKWARD
        volumes = {volume.name: volume for volume in component.pod_template.spec.volumes}
        mounted = {each.mount_path: volumes[each.name] for each in component.main.volume_mounts}
        assert mounted[parsed.model].host_path["path"] == deployment.checkpoint
        folder, _, name = parsed.extra_engine_args.rpartition("/")
        assert mounted[folder].config_map["name"] == config["metadata"]["name"]
        assert yaml.safe_load(config["data"][name]) == engine_config(deployment, group)
    stored = msgspec.json.decode(config["data"]["deployment.json"], type=Deployment)
    assert (stored.model, stored.groups) == (AWKWARD, deployment.groups)


def test_other_pods_reach_only_the_proxy(tmp_path):
    _, components, _, policy = applied(deployment_of("3P+5D"), tmp_path)
    frontend, proxy = components["frontend"].pod_template.spec.containers
    assert proxy.args[-3:] == ["0.0.0.0", "8000", frontend.args[-1]]
    assert proxy.env[0].value_from["secretKeyRef"].name == "splitserve-api-key"
    assert f"127.0.0.1:{frontend.args[-1]}/" in frontend.readiness_probe.exec["command"][-1]
    selected = policy["spec"]["podSelector"]["matchLabels"]
    assert all(each.pod_template.metadata.labels == selected for each in components.values())
    from_anywhere = [rule for rule in policy["spec"]["ingress"] if "from" not in rule]
    assert from_anywhere == [{"ports": [{"port": 8000}]}]


def test_without_auth_the_frontend_itself_listens_on_the_pods_address(tmp_path):
    deployment = deployment_of("8A", network=Network(no_auth=True), router="dynamo")
    _, components, config, _ = applied(deployment, tmp_path)
    assert set(components) == {"frontend", "aggregated"}
    [frontend] = components["frontend"].pod_template.spec.containers
    assert frontend.image == IMAGE
    assert "127.0.0.1:8000/" in frontend.liveness_probe.exec["command"][-1]
    assert "--port" not in frontend.args
    assert '"host": "0.0.0.0"' in config["data"]["deployment.json"]


def test_our_pods_pass_their_probes_and_the_frontend_outlives_a_slow_load(tmp_path):
    """The containers' own commands, with the operator's variables but discovery in files."""
    spec = Spec(model="llama3.1-8b", device="h100", backend="emulated")
    _, components, _, _ = applied(resolve(spec, parse_layout("1A")), tmp_path)
    settings = tmp_path / "deployment.json"
    model = str(tmp_path / "emulated-model")
    settings.write_text(settings.read_text().replace(EMULATED_MODEL_DIR, model))
    environment = os.environ | dynamo_environment(Network(), tmp_path / "discovery")
    environment |= {"DYN_NAMESPACE": "default-splitserve", "DYN_HEALTH_CHECK_ENABLED": "false"}
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(reserve_port()).getsockname()[1]

        def here(words):
            ported = (word.replace("8001", str(port)) for word in words)
            return [sys.executable, *(word.replace(CONFIG_DIR, str(tmp_path)) for word in ported)]

        def start(name, **added):
            command = here(components[name].main.args)
            stack.callback(
                stack.enter_context(subprocess.Popen(command, env=environment | added)).kill
            )

        def passes(probe):
            return not subprocess.run(
                here(probe.exec["command"][1:]), capture_output=True
            ).returncode

        frontend = components["frontend"].main
        start("frontend", DYN_NAMESPACE_PREFIX="default-splitserve")
        until(lambda: passes(frontend.startup_probe))
        assert passes(frontend.liveness_probe) and not passes(frontend.readiness_probe)
        system_ports = []
        for name in ("router", "aggregated"):
            system_ports.append(stack.enter_context(reserve_system_port()).getsockname()[1])
            start(
                name,
                DYN_SYSTEM_PORT=str(system_ports[-1]),
                DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS='["generate"]',
                DYN_NAMESPACE_WORKER_SUFFIX="1a2b3c",
            )
        until(lambda: passes(frontend.readiness_probe))
        for system_port in system_ports:
            for path in ("live", "health"):
                with urlopen(f"http://127.0.0.1:{system_port}/{path}") as answer:
                    assert answer.status == 200
        assert len(tokens(f"http://127.0.0.1:{port}", spec.model, [7] * 20, 3)) == 3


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
