"""Running llama-server on two cores: one process of two threads, or two behind nginx."""

import http.client
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.llama_cpp import Build

_SLOTS = 32  # in all
_SLOT_TOKENS = 256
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


class Tuning(NamedTuple):
    kind: str
    flash: str
    num_processes: int
    batch_size: int
    unified_kv: bool

    def __str__(self) -> str:
        shape = "2 threads" if self.num_processes == 1 else "2 processes behind nginx"
        batches = f"batches of {self.batch_size}, {'one KV' if self.unified_kv else 'a KV a slot'}"
        return f"{self.kind}, flash attention {self.flash}, {batches}, {shape}"


@contextmanager
def serving(build: Build, tuning: Tuning) -> Iterator[str]:
    """Yields the URL."""
    cores, slots = sorted(os.sched_getaffinity(0)), _SLOTS // tuning.num_processes
    options = {
        "--model": build.model(tuning.kind),
        "--threads": 2 // tuning.num_processes,
        "--flash-attn": tuning.flash,
        "--parallel": slots,
        "--ctx-size": slots * _SLOT_TOKENS,
        "--batch-size": tuning.batch_size,
        # MLPerf forbids reusing prompts, so saving them would be wasted work.
        "--cache-ram": 0,
        # The first free slot: it batches only neighbouring slots together.
        "--slot-prompt-similarity": 0,
        "--host": "127.0.0.1",
    }
    command = [build.program("llama-server"), "--log-disable"]
    command.append("--kv-unified" if tuning.unified_kv else "--no-kv-unified")
    command += [str(word) for pair in options.items() for word in pair]
    with ExitStack() as stack:
        ports = []
        for index in range(tuning.num_processes):
            pinning = ["taskset", "-c", str(cores[index])] if tuning.num_processes > 1 else []
            ports.append(port := _free_port())
            stack.enter_context(_running([*pinning, *command, "--port", str(port)], port))
        if len(ports) > 1:
            folder, port = stack.enter_context(tempfile.TemporaryDirectory()), _free_port()
            servers = " ".join(f"server 127.0.0.1:{each};" for each in ports)
            config = Path(folder) / "nginx.conf"
            config.write_text(_NGINX.format(folder=folder, servers=servers, port=port))
            stack.enter_context(_running(["nginx", "-e", "stderr", "-c", str(config)], port))
        yield f"http://127.0.0.1:{port}"


@contextmanager
def _running(command: list[str], port: int) -> Iterator[None]:
    with subprocess.Popen(command) as process:
        try:
            deadline = time.monotonic() + 60
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"did not start: {' '.join(command)}")
                time.sleep(0.1)
            yield
        finally:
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
