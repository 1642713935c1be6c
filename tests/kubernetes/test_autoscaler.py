"""The autoscaler's own command, under its own role, before the real API server.

A small server of ours stands in for the frontend's /metrics.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest
import yaml

from deploy.targets.autoscaler import ADAPTERS, API_VERSION
from deploy.targets.policies import resource
from harness.cli.main import main
from tests.deploy.endpoint import until
from tests.kubernetes.control_plane import Refused

NAMESPACE = "scaled"
ACCOUNT = f"system:serviceaccount:{NAMESPACE}:splitserve-autoscaler"
FLAGS = (
    "deploy --target kubernetes --model llama3.1-8b --device h100 --backend emulated "
    "--layout 1P+1D --workload 2000-4000:10-30 --ttft-ms 500 --autoscale --devices 6 --start-s 8"
)


class Routers(BaseHTTPRequestHandler):
    """Of `server.qps` requests a second. Workers are ready as soon as they are asked for."""

    def do_GET(self):
        server, now_s = self.server, time.monotonic()
        if server.qps is None:
            return self.send_error(503)
        server.count += server.qps * (now_s - server.counted_s)
        server.counted_s, count = now_s, int(server.count)
        values = {"requests": 0, "prefill_workers": 9, "decode_workers": 9}
        values |= {"arrived_requests_total": count, "arrived_prompt_tokens_total": 3000 * count}
        values |= {"completed_requests_total": count, "completed_answer_tokens_total": 20 * count}
        self.send_response(200)
        self.end_headers()
        for name, value in values.items():
            self.wfile.write(f'splitserve_{name}{{router="a"}} {value}\n'.encode())
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def applied(cluster, tmp_path_factory):
    """With an adapter for each component that asks for one, as the operator makes them."""
    out = tmp_path_factory.mktemp("autoscaled")
    assert main([*FLAGS.split(), "--out", str(out)]) == 0
    namespace = resource("v1", "Namespace", NAMESPACE)
    namespace["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.create("default", namespace)
    cluster.kubectl("apply", "-n", NAMESPACE, "--validate=strict", "-f", out / "kubernetes.yaml")
    graph, *_ = yaml.safe_load_all((out / "kubernetes.yaml").read_text())
    pools = {c["name"]: c["replicas"] for c in graph["spec"]["components"] if "scalingAdapter" in c}
    for name, count in {**pools, "other": 1}.items():
        spec = {"replicas": count, "dgdRef": {"name": "splitserve", "componentName": name}}
        kind = "DynamoGraphDeploymentScalingAdapter"
        cluster.create(NAMESPACE, resource(API_VERSION, kind, f"splitserve-{name}", spec=spec))
    [pod] = until(lambda: cluster.get(NAMESPACE, "pods"))
    return pod["spec"]


def replicas(cluster):
    found = {a["metadata"]["name"]: a["spec"]["replicas"] for a in cluster.get(NAMESPACE, ADAPTERS)}
    return found["splitserve-prefill"], found["splitserve-decode"]


@contextlib.contextmanager
def autoscaler(cluster, pod, folder, endpoint):
    """As a kubelet would run the pod, with its paths and the Service's name moved."""
    [main], [volume] = pod["containers"], pod["volumes"]
    name = volume["configMap"]["name"]
    [config] = cluster.get(NAMESPACE, "configmap", f"--field-selector=metadata.name={name}")
    for file, text in config["data"].items():
        (folder / file).write_text(text)
    token = cluster.kubectl("create", "token", "-n", NAMESPACE, pod["serviceAccountName"])
    (folder / "token").write_text(token)
    (folder / "namespace").write_text(NAMESPACE)
    shutil.copy(cluster.kubeconfig.parent / "certificates/apiserver.crt", folder / "ca.crt")
    server = urlsplit(
        json.loads(cluster.kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
    )
    address = {
        "KUBERNETES_SERVICE_HOST": server.hostname,
        "KUBERNETES_SERVICE_PORT": str(server.port),
    }
    settings, service, *adapters = main["args"]
    assert service == "http://splitserve-frontend:8000"
    settings = settings.replace(main["volumeMounts"][0]["mountPath"], str(folder))
    command = [sys.executable, *main["command"][1:], settings, endpoint, *adapters]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [*command, "--account", folder], env=os.environ | address, stderr=log
        ) as run,
    ):
        try:
            yield (folder / "log").read_text
        finally:
            run.terminate()
    assert run.returncode == 0


def test_it_sets_each_pools_replicas_and_leaves_them_without_metrics(cluster, applied, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Routers) as routers:
        routers.qps, routers.count, routers.counted_s = 50, 0, time.monotonic()
        threading.Thread(target=routers.serve_forever, daemon=True).start()
        with autoscaler(
            cluster, applied, tmp_path, f"http://127.0.0.1:{routers.server_port}"
        ) as log:
            # A prefill worker takes about 20 of these requests a second, and decode all of them.
            until(lambda: replicas(cluster) == (3, 1), 300)
            routers.qps = 1000
            until(lambda: replicas(cluster) == (5, 1))
            routers.qps = None
            until(lambda: "the workers stay as they are" in log())
            time.sleep(40)  # longer than it waits before it shrinks
            assert replicas(cluster) == (5, 1)
            routers.qps = 1
            until(lambda: replicas(cluster) == (1, 1))
            assert "1P+1D to 3P+1D: " in log() and "the most within the limits" in log()
        routers.shutdown()


@pytest.mark.parametrize(
    "command",
    [
        f"scale {ADAPTERS}/splitserve-other --replicas 2",
        f"get {ADAPTERS}/splitserve-other --subresource scale",
        f"delete {ADAPTERS}/splitserve-decode",
        f"annotate {ADAPTERS}/splitserve-decode a=b",
        "get dynamographdeployments",
        "get secrets",
        "get pods",
    ],
)
def test_its_role_allows_nothing_else(cluster, applied, command):
    own = f"get {ADAPTERS}/splitserve-decode --subresource scale"
    assert cluster.answers(*own.split(), "-n", NAMESPACE, "--as", ACCOUNT)
    with pytest.raises(Refused, match="forbidden"):
        cluster.kubectl(*command.split(), "-n", NAMESPACE, "--as", ACCOUNT)
