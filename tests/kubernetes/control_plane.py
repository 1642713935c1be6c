"""Kubernetes' own API server, scheduler and controllers, with etcd, on loopback."""

import contextlib
import json
import secrets
import socket
import subprocess

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.deploy.endpoint import until

_CONTROLLERS = "deployment,replicaset,endpointslice,disruption"


class Refused(Exception):
    pass


class Cluster:
    def __init__(self, programs, folder):
        self._kubectl = [programs / "kubectl", "--cache-dir", folder / "cache"]
        self.kubeconfig = folder / "kubeconfig"

    def kubectl(self, *arguments, given=None):
        command = [*self._kubectl, "--kubeconfig", self.kubeconfig, *arguments]
        text = given and json.dumps(given)
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        if done.returncode:
            raise Refused(done.stderr)
        return done.stdout

    def answers(self, *arguments):
        with contextlib.suppress(Refused):
            return self.kubectl(*arguments) is not None
        return False

    def create(self, namespace, *resources, dry_run=False):
        listed = {"apiVersion": "v1", "kind": "List", "items": resources}
        options = ["--validate=strict", f"--dry-run={'server' if dry_run else 'none'}"]
        return self.kubectl("create", "-n", namespace, *options, "-f", "-", given=listed)

    def get(self, namespace, kind, *options):
        return json.loads(self.kubectl("get", "-n", namespace, kind, "-o=json", *options))["items"]

    def set_status(self, namespace, name, status):
        patch = json.dumps({"status": status})
        self.kubectl("patch", "-n", namespace, name, "--subresource=status", "-p", patch)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(programs, folder):
    cluster, token, port = Cluster(programs, folder), secrets.token_hex(16), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "accounts.key").write_bytes(key)
    server = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    cluster.kubeconfig.write_text(json.dumps(config))
    with contextlib.ExitStack() as stack:

        def start(name, flags):
            log = stack.enter_context((folder / f"{name}.log").open("wb"))
            command = [programs / name, *flags.split()]
            process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
            stack.callback(stack.enter_context(process).kill)

        start(
            "etcd",
            f"--listen-client-urls {store} --advertise-client-urls {store} "
            f"--listen-peer-urls {peer}",
        )
        start(
            "kube-apiserver",
            f"--etcd-servers {store} --secure-port {port} --cert-dir certificates "
            "--bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
            "--endpoint-reconciler-type none --token-auth-file tokens --authorization-mode RBAC "
            "--service-account-key-file accounts.key "
            "--service-account-signing-key-file accounts.key "
            "--service-account-issuer test --service-cluster-ip-range 198.51.100.0/24 "
            "--disable-admission-plugins ServiceAccount,TaintNodesByCondition",
        )
        until(lambda: cluster.answers("get", "--raw", "/readyz"), 180)
        client = "--kubeconfig kubeconfig --secure-port 0 --leader-elect=false"
        start("kube-scheduler", client)
        start("kube-controller-manager", f"{client} --controllers {_CONTROLLERS}")
        yield cluster
