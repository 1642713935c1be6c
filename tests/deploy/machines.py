"""Two machines, as network namespaces joined by a cable, and etcd and NATS on the first.

Nothing here touches the host's network, and a namespace ends with its last process.
"""

import ctypes
import functools
import os
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

_CLONE_NEWNET = 0x40000000
# Debian puts `ip` and `nats-server` where only root's PATH looks.
_PATH = f"{os.environ['PATH']}:/usr/sbin"


@functools.cache
def why_not():
    for program in ("ip", "unshare", "nsenter", "setpriv", "etcd", "nats-server"):
        if not shutil.which(program, path=_PATH):
            return f"{program} is not installed (iproute2, util-linux, etcd-server, nats-server)"
    script = "mount -t sysfs sysfs /sys && ip link add name one type veth peer name two"
    command = ["unshare", "--net", "--mount", "sh", "-c", script]
    if subprocess.run(command, env={"PATH": _PATH}, capture_output=True).returncode:
        return "making network namespaces needs root"
    return None


class Machine:
    def __init__(self, address, folder):
        self.address = address
        self.folder = folder
        self._processes = []
        # UCX finds interfaces in /sys, which shows those of whoever mounted it.
        script = "mount -t sysfs sysfs /sys && ip link set lo up && echo && exec cat"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", script],
            env={"PATH": _PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()

    def connect_to(self, other):
        pid = other._holder.pid
        self._run(f"ip link add name cable type veth peer name cable netns {pid}")
        for machine in (self, other):
            machine._run(f"ip address add {machine.address}/24 dev cable && ip link set cable up")

    def start(self, name, command, environment=None):
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                [*self._enter(), "setpriv", "--pdeathsig", "KILL", *map(str, command)],
                env=os.environ | {"PATH": _PATH} | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        return process

    def start_server(self, name, command, port):
        process = self.start(name, command)
        deadline = time.monotonic() + 30
        while self.call(_is_refused, self.address, port):
            assert process.poll() is None and time.monotonic() < deadline, f"{name} did not start"
            time.sleep(0.05)
        return process

    def call(self, function, *arguments, **options):
        """Run a function on a thread whose sockets are this machine's."""

        def inside():
            with open(f"/proc/{self._holder.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            return function(*arguments, **options)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def bytes_received(self):
        return int(self._run("cat /sys/class/net/cable/statistics/rx_bytes"))

    def close(self):
        for process in self._processes:
            process.send_signal(signal.SIGKILL)
        for process in self._processes:
            process.wait()
        self._holder.communicate()

    def _enter(self):
        return ["nsenter", "--target", str(self._holder.pid), "--net", "--mount"]

    def _run(self, script):
        return subprocess.check_output([*self._enter(), "sh", "-c", script], env={"PATH": _PATH})


def two_machines(folder):
    if reason := why_not():
        pytest.skip(reason)
    first, second = Machine("192.0.2.1", folder), Machine("192.0.2.2", folder)
    first.connect_to(second)
    return first, second


def start_etcd(machine, data="etcd-data"):
    url, peers = f"http://{machine.address}:2379", "http://127.0.0.1:2380"
    options = {
        "data-dir": machine.folder / data,
        "listen-client-urls": url,
        "advertise-client-urls": url,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    return machine.start_server("etcd", ["etcd", *flags], 2379)


def start_nats(machine):
    return machine.start_server("nats", ["nats-server", "--addr", machine.address], 4222)


def _is_refused(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) != 0
