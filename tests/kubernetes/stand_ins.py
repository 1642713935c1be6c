"""What the test cluster lacks: Dynamo's operator, and a kubelet.

The operator's part follows its source, deploy/operator/internal/dynamo in ai-dynamo/dynamo 1.4.0.
The kubelet runs a pod's command as a local process, with its ports and paths moved.
"""

import contextlib
import os
import subprocess
import sys
import threading
from urllib.request import urlopen

import psutil

from deploy.targets.containers import CONFIG_DIR
from deploy.targets.image import EMULATED_MODEL, EMULATED_MODEL_DIR
from deploy.targets.policies import resource
from splitserve.runtime.ports import reserve_system_port

_DISCOVERED = {
    "nvidia.com/dynamo-discovery-backend": "kubernetes",
    "nvidia.com/dynamo-discovery-enabled": "true",
}
_ON_LOOPBACK = {
    "DYN_TCP_RPC_HOST": "127.0.0.1",
    "DYN_TCP_RESPONSE_STREAM_HOST": "lo",
    "DYN_EVENT_PLANE_HOST": "127.0.0.1",
    "DYN_SYSTEM_HOST": "127.0.0.1",
    "UCX_NET_DEVICES": "lo",
    "SPLITSERVE_MULTIPLEX": "0",  # pods share no Unix sockets
}


def pod_template(graph, component):
    """With the operator's variables, which ours override."""
    template, name = component["podTemplate"], graph["metadata"]["name"]
    main, *sidecars = template["spec"]["containers"]
    settings = {"DYN_NAMESPACE": f"default-{name}", "DYN_COMPONENT": component["type"]}
    if component["type"] == "frontend":
        settings["DYN_NAMESPACE_PREFIX"] = settings["DYN_NAMESPACE"]
    else:
        settings["DYN_SYSTEM_PORT"], settings["DYN_HEALTH_CHECK_ENABLED"] = "9090", "false"
        settings["DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS"] = '["generate"]'
        settings["DYN_NAMESPACE_WORKER_SUFFIX"] = "1a2b3c"
    listed = [{"name": key, "value": value} for key, value in settings.items()]
    variables = {each["name"]: each for each in (*listed, *graph["spec"]["env"], *main["env"])}
    containers = [main | {"env": list(variables.values())}, *sidecars]
    return template | {"spec": template["spec"] | {"containers": containers}}


def workloads(graph):
    """A Deployment for each component, and the Service by which Dynamo discovers its pods."""
    for component in graph["spec"]["components"]:
        template, name = pod_template(graph, component), component["name"]
        labels = template["metadata"]["labels"]
        spec = {"replicas": component["replicas"], "selector": {"matchLabels": labels}}
        yield resource("apps/v1", "Deployment", name, spec=spec | {"template": template})
        service = resource("v1", "Service", name, spec={"selector": labels})
        service["spec"]["ports"] = [{"port": 8000 if name == "frontend" else 9090}]
        service["metadata"]["labels"] = _DISCOVERED
        yield service


def add_node(cluster, name, *, labels=None, taints=(), resources=None):
    node = resource("v1", "Node", name, spec={"taints": taints})
    node["metadata"]["labels"] = labels or {}
    room = {"cpu": "200", "memory": "2000Gi", "pods": "100"} | (resources or {})
    cluster.create("default", node | {"status": {"capacity": room, "allocatable": room}})


class Container:
    def __init__(self, pod, kubelet):
        [self._spec] = pod["spec"]["containers"]
        self.name = pod["metadata"]["name"]
        self.component = pod["metadata"]["labels"]["splitserve/component"]
        with reserve_system_port() as placeholder:
            self.port = placeholder.getsockname()[1]
        self._folder = kubelet.folder / self.name
        self._folder.mkdir()
        moved = {
            EMULATED_MODEL_DIR: str(kubelet.written / EMULATED_MODEL),
            '"port": 8000': f'"port": {self.port}',
            '"0.0.0.0"': '"127.1"',  # loopback to the resolver, but it still makes us ask for a key
        }
        [config] = [each["configMap"] for each in pod["spec"]["volumes"]]
        for name, text in kubelet.config_map(config["name"]).items():
            for old, new in moved.items():
                text = text.replace(old, new)
            (self._folder / name).write_text(text)
        self._environment = os.environ | _ON_LOOPBACK | {"KUBECONFIG": kubelet.kubeconfig}
        self._environment |= {
            f"POD_{key.upper()}": pod["metadata"][key] for key in ("name", "namespace", "uid")
        }
        for each in self._spec["env"]:
            secret = each.get("valueFrom", {}).get("secretKeyRef")
            value = kubelet.secret(secret) if secret else each.get("value", "")
            self._environment[each["name"]] = value
        if "DYN_SYSTEM_PORT" in self._environment:
            self._environment["DYN_SYSTEM_PORT"] = str(self.port)
        self.is_ready, self.is_stopping, self.restarts = False, False, 0
        self.start()

    def start(self):
        with (self._folder / "log").open("ab") as log:
            command = self._here(self._spec["command"] + self._spec["args"])
            self.process = psutil.Popen(command, env=self._environment, stdout=log, stderr=log)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*self.process.children(recursive=True), self.process):
                process.kill()

    def passes(self, kind):
        probe = self._spec[f"{kind}Probe"]
        if "exec" in probe:
            command = self._here(probe["exec"]["command"])
            done = subprocess.run(command, env=self._environment, capture_output=True)
            return not done.returncode
        with contextlib.suppress(OSError):
            url = f"http://127.0.0.1:{self.port}{probe['httpGet']['path']}"
            return bool(urlopen(url, timeout=probe["timeoutSeconds"]).read())
        return False

    def _here(self, words):
        moved = (
            word.replace(CONFIG_DIR, str(self._folder)).replace(":8000/", f":{self.port}/")
            for word in words
        )
        return [sys.executable if word == "python3" else word for word in moved]


class Kubelet(threading.Thread):
    """Runs the scheduled pods of one namespace. `written` is the folder that `deploy` wrote."""

    def __init__(self, cluster, namespace, written, folder):
        super().__init__()
        self._cluster, self._namespace = cluster, namespace
        self.kubeconfig, self.written, self.folder = str(cluster.kubeconfig), written, folder
        self.containers = {}
        self._num_started = 0
        self._is_done = threading.Event()

    def config_map(self, name):
        return self._named("configmap", name)["data"]

    def secret(self, reference):
        template = f"go-template={{{{.data.{reference['key']} | base64decode}}}}"
        arguments = ("-n", self._namespace, "secret", reference["name"], "-o", template)
        return self._cluster.kubectl("get", *arguments)

    def running(self, component):
        assert self.is_alive()
        return [each for each in [*self.containers.values()] if each.component == component]

    def run(self):
        try:
            while not self._is_done.wait(0.5):
                for pod in self._cluster.get(self._namespace, "pods"):
                    if pod["spec"].get("nodeName"):
                        self._tend(pod)
        finally:
            for container in self.containers.values():
                container.kill()
                container.process.wait()

    def stop(self):
        self._is_done.set()
        self.join()

    def _named(self, kind, name):
        return self._cluster.get(self._namespace, kind, f"--field-selector=metadata.name={name}")[0]

    def _tend(self, pod):
        name = pod["metadata"]["name"]
        if name not in self.containers:
            self.containers[name] = Container(pod, self)
            self._num_started += 1
            address = f"192.0.2.{self._num_started}"  # for EndpointSlices; nothing connects to it
            self._set_status(name, phase="Running", podIP=address, podIPs=[{"ip": address}])
        container = self.containers[name]
        has_ended = container.process.poll() is not None
        if "deletionTimestamp" in pod["metadata"]:
            if has_ended:
                self._cluster.kubectl(
                    "delete", "-n", self._namespace, "pod", name, "--grace-period=0", "--force"
                )
                del self.containers[name]
            elif not container.is_stopping:
                container.is_stopping = True
                container.process.terminate()
        elif has_ended:
            self._set_ready(container, False)
            container.restarts += 1
            container.start()
        elif not container.is_ready and container.passes("readiness"):
            self._set_ready(container, True)

    def _set_ready(self, container, is_ready):
        self._set_status(container.name, conditions=[{"type": "Ready", "status": str(is_ready)}])
        container.is_ready = is_ready

    def _set_status(self, name, **status):
        self._cluster.set_status(self._namespace, f"pod/{name}", status)
