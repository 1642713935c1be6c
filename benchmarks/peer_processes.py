"""Starting a peer's HTTP servers: one process, or one on each core behind nginx."""

import http.client
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_START_S = 900  # vLLM compiles the model at its first start
_NGINX = """
daemon off; master_process off; pid {folder}/pid; events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}; proxy_temp_path {folder};
    fastcgi_temp_path {folder}; scgi_temp_path {folder}; uwsgi_temp_path {folder};
    upstream servers {{ least_conn; {servers} }}
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass http://servers; proxy_buffering off; proxy_http_version 1.1; }}
    }}
}}
"""


class Setting(NamedTuple):
    chosen: Mapping[str, str]  # a value for each of the peer's `choices`
    num_processes: int
    num_threads: int  # of each process
    step_tokens: int

    def __str__(self) -> str:
        threads = f"{self.num_threads} thread{'s' * (self.num_threads > 1)}"
        shape = f"{self.num_processes} behind nginx" if self.num_processes > 1 else threads
        chosen = ", ".join(f"{name} {value}" for name, value in self.chosen.items())
        return f"{chosen}, {self.step_tokens} tokens a step, {shape}"


class Peer(NamedTuple):
    name: str
    choices: Mapping[str, Sequence[str]]  # what is tuned, starting from the first value of each
    command: Callable[[Setting], list[str]]  # of one process, without its address

    def serving(self, setting: Setting) -> AbstractContextManager[str]:
        """Yields the URL."""
        return servers(self.command(setting), setting.num_processes)


def arguments(options: Mapping[str, object]) -> list[str]:
    return [str(word) for pair in options.items() for word in pair]


@contextmanager
def servers(command: Sequence[str], num_processes: int) -> Iterator[str]:
    """Run `command --host H --port P`, pinned to a core each if several. Yields their one URL."""
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        commands = {}
        for index in range(num_processes):
            pinning = ["taskset", "-c", str(cores[index])] if num_processes > 1 else []
            port = _free_port()
            commands[port] = [*pinning, *command, "--host", "127.0.0.1", "--port", str(port)]
        stack.enter_context(_running(commands))
        if num_processes > 1:
            folder, port = stack.enter_context(tempfile.TemporaryDirectory()), _free_port()
            upstream = " ".join(f"server 127.0.0.1:{each};" for each in commands)
            config = Path(folder) / "nginx.conf"
            config.write_text(_NGINX.format(folder=folder, servers=upstream, port=port))
            stack.enter_context(_running({port: ["nginx", "-e", "stderr", "-c", str(config)]}))
        yield f"http://127.0.0.1:{port}"


@contextmanager
def _running(commands: Mapping[int, list[str]]) -> Iterator[None]:
    """Start all at once, and wait until each answers on its port."""
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        processes = {}
        for port, command in commands.items():
            process = subprocess.Popen(command, stdout=log, stderr=log)
            processes[port] = stack.enter_context(process)
            stack.callback(_kill_family, process.pid)
        deadline = time.monotonic() + _START_S
        for port, process in processes.items():
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    said = log.read()[-3000:]
                    raise SystemExit(f"{said}\ndid not start: {' '.join(commands[port])}")
                time.sleep(0.1)
        yield


def _kill_family(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _is_healthy(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    with suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
