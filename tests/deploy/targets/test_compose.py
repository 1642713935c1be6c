"""The Compose file as `docker-compose config` reads it, which needs no Docker daemon."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from deploy import watchdog
from deploy.backends import trtllm
from deploy.targets.containers import CONFIG_DIR
from deploy.targets.image import EMULATED_MODEL_DIR
from harness.resolve import resolve
from splitserve.config.deployment import Network
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.runtime.api_key import KEY_FILE_VARIABLE, KEY_VARIABLE
from splitserve.runtime.ports import reserve_system_port
from tests.deploy.deployments import AWKWARD, deployment_of, planned
from tests.deploy.endpoint import Refused, tokens, until
from tests.deploy.nvidia import install_nvidia_smi, needs_ai_dynamo, parse_with_dynamo
from tests.deploy.targets.written import ENGINES, IMAGE, two_free_ports, written

pytestmark = pytest.mark.skipif(
    shutil.which("docker-compose") is None, reason="docker-compose is not on PATH"
)


def project_of(deployment, folder):
    file = written(deployment, "compose", folder) / "compose.yaml"
    command = ["docker-compose", "-f", file, "config", "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout.replace("$$", "$"))  # it prints a `$` doubled


def services_of(deployment, folder):
    return project_of(deployment, folder)["services"]


def watched(service):
    """The command that the service's watchdog runs."""
    python, script, *rest = service["command"]
    [mount] = [each for each in service["volumes"] if each["target"] == script]
    assert Path(mount["source"]).read_text() == Path(watchdog.__file__).read_text()
    return rest[rest.index(python) :]


def gpus_of(services):
    visible = (each["environment"].get("CUDA_VISIBLE_DEVICES") for each in services.values())
    return sorted(filter(None, visible))


@needs_ai_dynamo
@pytest.mark.parametrize("layout", ["8A", "2P+3Dtp2", "2P+6A"])
def test_each_worker_gets_its_files_and_a_command_that_dynamo_reads(tmp_path, layout):
    deployment = deployment_of(layout, model=AWKWARD, checkpoint=f"/models/{AWKWARD}")
    services = services_of(deployment, tmp_path / AWKWARD)
    for group in deployment.groups:
        for index in range(group.pool.count):
            service = services.pop(f"{group.pool.role}-{index}")
            assert service["image"] == trtllm.Trtllm.image
            parsed = parse_with_dynamo(watched(service)[1:])
            assert parsed.served_model_name == AWKWARD
            mounted = {volume["target"]: volume["source"] for volume in service["volumes"]}
            assert mounted[parsed.model] == deployment.checkpoint
            settings = yaml.safe_load(Path(mounted[parsed.extra_engine_args]).read_text())
            assert settings == trtllm.engine_config(deployment, group)
    assert {name: each["image"] for name, each in services.items()} == {
        "download": IMAGE,
        "router": IMAGE,
        "frontend": IMAGE,
    }
    assert Path(services["download"]["build"]["context"], "Dockerfile").is_file()


@pytest.mark.parametrize(
    ("count", "expected"), [(0, ["0,1", "2,3", "4,5", "6,7"]), (8, ["0,4", "1,5", "2,6", "3,7"])]
)
def test_gpus_follow_the_links_if_this_machine_has_them(tmp_path, monkeypatch, count, expected):
    install_nvidia_smi(
        tmp_path, monkeypatch, count=count, link=lambda a, b: "NV4" if a % 4 == b % 4 else "SYS"
    )
    assert gpus_of(services_of(deployment_of("1Ptp2+3Dtp2"), tmp_path / "out")) == expected


@pytest.mark.parametrize(
    "network", [Network(), Network(host="0.0.0.0"), Network(host="0.0.0.0", no_auth=True)]
)
def test_the_frontend_alone_gets_the_keys_that_are_set_at_its_start(tmp_path, monkeypatch, network):
    def given():
        """By service: the variable, and the file on the host that it is told to read."""
        project, found = project_of(deployment_of("1P+1D", network=network), tmp_path), {}
        for name, service in project["services"].items():
            secrets = {
                each["target"]: project["secrets"][each["source"]] for each in service["secrets"]
            }
            environment = service["environment"]
            assert secrets.pop(environment["HF_TOKEN_PATH"])["environment"] == "HF_TOKEN"
            assert not secrets or name == "frontend"
            path = environment.get(KEY_FILE_VARIABLE)
            found[name] = environment.get(KEY_VARIABLE), path and secrets[path]["file"]
        return {name: keys for name, keys in found.items() if any(keys)}

    assert given() == {}
    monkeypatch.setenv(KEY_VARIABLE, "the key")
    monkeypatch.setenv(KEY_FILE_VARIABLE, "/etc/my keys")
    assert given() == {"frontend": ("the key", "/etc/my keys")}
    assert "the key" not in (tmp_path / "compose.yaml").read_text()


def test_a_rehearsal_needs_neither_gpus_nor_nvidias_image(tmp_path, tiny_model):
    deployment = deployment_of("1P+1D", backend="emulated", checkpoint=str(tiny_model))
    services = services_of(deployment, tmp_path)
    assert {each["image"] for each in services.values()} == {IMAGE}
    assert not gpus_of(services)
    copied = {path.name for path in (tmp_path / "emulated-model").iterdir()}
    assert copied == {"config.json", "tokenizer.json", "tokenizer_config.json"}


def test_a_folder_of_links_that_would_dangle_in_a_container_is_refused(tmp_path):
    (tmp_path / "config.json").symlink_to("../../blobs/1f0a")
    with pytest.raises(BadInput, match="--local-dir"):
        services_of(deployment_of("8A", checkpoint=str(tmp_path)), tmp_path / "out")


@pytest.mark.parametrize("engine", ENGINES)
def test_every_service_has_resources_a_health_check_and_time_to_drain(tmp_path, engine):
    deployment = deployment_of("1P+1Dtep2", backend=engine, num_devices=3, replicas=2)
    services = services_of(deployment, tmp_path)
    assert services.pop("download")["restart"] == "no"
    assert gpus_of(services) == ["0", "1", "2,3", "4,5"]
    for service in services.values():
        resources = service["deploy"]["resources"]
        assert 0 < int(resources["reservations"]["memory"]) < int(resources["limits"]["memory"])
        assert (service["restart"], service["stop_grace_period"]) == ("unless-stopped", "1m30s")
    checks = {each["healthcheck"]["test"][-1] for each in services.values()}
    assert len(checks) == len(services) == 6
    workers = {name for name in services if name not in ("router", "frontend")}
    for name in workers:
        worker = services[name]
        assert watched(worker)[:3] == ["python3", "-m", f"dynamo.{engine}"]
        assert worker["ipc"] == worker["pid"] == "host"
        assert f":{worker['environment']['DYN_SYSTEM_PORT']}/" in worker["healthcheck"]["test"][-1]
        assert worker["depends_on"]["download"]["condition"] == "service_completed_successfully"
    # Compose stops a service before those that it depends on, so streams drain from the outside.
    assert set(services["frontend"]["depends_on"]) == {"router"}
    assert set(services["router"]["depends_on"]) == workers


@pytest.mark.parametrize(
    "command",
    [
        "router.frontend --deployment {0}/deployment.json --port {2}",
        "deploy.proxy 127.0.0.1 {1} {2}",
    ],
)
def test_the_first_releases_containers_end_at_once_in_this_image(tmp_path, tiny_model, command):
    """On Compose and on Kubernetes its frontend had no key, and a proxy before it did."""
    port = two_free_ports()
    network = Network(port=port)
    written(deployment_of("1A", checkpoint=str(tiny_model), network=network), "shell", tmp_path)
    words = [word.format(tmp_path, port, port + 1) for word in command.split()]
    done = subprocess.run([sys.executable, "-P", "-m", *words], capture_output=True, timeout=60)
    assert done.returncode and re.search(b"arguments: --port|No module named", done.stderr)


def test_each_frontend_and_router_is_a_service(tmp_path):
    network = Network(nats="nats://127.0.0.1:4222", frontends=2, routers=2)
    services = services_of(deployment_of("1A", network=network), tmp_path)
    routers = {"router-0", "router-1"}
    assert [set(services[f"frontend-{n}"]["depends_on"]) for n in (0, 1)] == [routers] * 2
    assert len({services[name]["environment"]["DYN_SYSTEM_PORT"] for name in routers}) == 2


def test_the_services_pass_their_health_checks_check_keys_and_outlive_a_freeze(
    tmp_path, monkeypatch
):
    """Each service's own command and environment, as a local process with local paths and ports."""
    port = two_free_ports()
    spec = Spec(model="llama3.1-8b", device="h100", backend="emulated", port=port)
    with monkeypatch.context() as of_compose:
        of_compose.setenv(KEY_FILE_VARIABLE, str(tmp_path / "api_keys"))
        services = services_of(resolve(spec, parse_layout("1A")), tmp_path)
    (tmp_path / "api_keys").write_text("a key\nthe key\n")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port + 1}")  # Docker may add one
    with contextlib.ExitStack() as stack:
        local = {CONFIG_DIR: tmp_path, "/run/secrets": tmp_path, "/cache": tmp_path}
        local[EMULATED_MODEL_DIR] = tmp_path / "emulated-model"
        for name in ("aggregated-0", "router"):
            free = stack.enter_context(reserve_system_port()).getsockname()[1]
            local[services[name]["environment"]["DYN_SYSTEM_PORT"]] = free

        def here(text):
            pattern = "|".join(rf"(?<![\w-]){re.escape(old)}\b" for old in local)
            return re.sub(pattern, lambda match: str(local[match[0]]), text)

        def environment(service):
            return os.environ | {
                name: here(value) for name, value in service["environment"].items() if value
            }

        def start(service):
            command = [sys.executable if w == "python3" else here(w) for w in service["command"]]
            return stack.enter_context(psutil.Popen(command, env=environment(service)))

        def is_healthy(service):
            command = [sys.executable, *map(here, service["healthcheck"]["test"][2:])]
            return not subprocess.run(
                command, env=environment(service), capture_output=True
            ).returncode

        settings = tmp_path / "deployment.json"
        model = str(local[EMULATED_MODEL_DIR])
        settings.write_text(settings.read_text().replace(EMULATED_MODEL_DIR, model))
        assert start(services.pop("download")).wait() == 0
        assert not any(map(is_healthy, services.values()))
        started = {name: start(service) for name, service in services.items()}
        for process in started.values():
            stack.callback(process.terminate)
        until(lambda: all(map(is_healthy, services.values())))
        assert (tmp_path / "discovery").stat().st_mode & 0o777 == 0o700
        [frozen] = started["frontend"].children()
        frozen.suspend()
        until(lambda: not frozen.is_running() and is_healthy(services["frontend"]))
        url = f"http://127.0.0.1:{port}"
        assert len(tokens(url, spec.model, [7] * 20, 3, "the key")) == 3
        with pytest.raises(Refused, match="401"):
            tokens(url, spec.model, [7] * 20, 3)


@pytest.mark.parametrize(
    ("layout", "has_window", "privileges"),
    [("2A", True, set()), ("1P+1D", False, {"pid"}), ("1P+1D", True, {"pid", "cap_add"})],
)
def test_workers_get_only_the_privileges_that_their_kv_needs(
    tmp_path, layout, has_window, privileges
):
    deployment = planned(deployment_of(layout, has_sliding_window=has_window))
    file = written(deployment, "compose", tmp_path) / "compose.yaml"
    for name, service in yaml.safe_load(file.read_text())["services"].items():
        assert service.keys() & {"pid", "cap_add"} == (privileges if "-" in name else set())
