"""A Bash launcher for one machine, to run by hand or under systemd or Slurm."""

import os
import shlex
import sys
from pathlib import Path

import msgspec

from deploy import processes
from deploy.backends import backend_of
from deploy.targets.describe import title_of
from deploy.targets.download import download_arguments, with_folder
from deploy.targets.image import EMULATED_MODEL
from splitserve.config.deployment import Deployment
from splitserve.host import IS_LINUX
from splitserve.runtime.api_key import KEY_FILE_VARIABLE, KEY_VARIABLE, needs_key
from splitserve.runtime.dynamo_settings import dynamo_environment

FILE = "launch.sh"

_SECRETS = (KEY_VARIABLE, KEY_FILE_VARIABLE)
_START = """\
#!/usr/bin/env bash
# {title}, written by `splitserve deploy`.
# It runs until SIGINT or SIGTERM. A process that freezes is restarted.
# If one ends, this stops the others and exits with 1.
# shellcheck disable=SC2016  # what is in single quotes is meant literally
set -euo pipefail
[[ ${{{key_file}:-/}} == /* ]] || {key_file}=$PWD/${key_file}
cd -- "$(dirname -- "${{BASH_SOURCE[0]}}")"
"""
_FUNCTIONS = """\
pids=()
names=()

# A session of its own keeps Ctrl-C from a process until its turn comes, and it ends when we do.
start() {
    local name=$1
    shift
    setsid setpriv --pdeathsig TERM "$python" -P -m deploy.watchdog "$@" \\
        > >(trap '' INT TERM; exec sed -u "s/^/[$name] /") 2>&1 &
    pids+=("$!")
    names+=("$name")
}

# From the client's side inwards, so that streams under way can finish; the workers all at once.
stop() {
    trap '' INT TERM
    local index
    for ((index = ${#pids[@]} - 1; index >= 0; index--)); do
        kill -TERM "${pids[index]}" 2>/dev/null || true
        ((index < num_workers)) || await "${pids[index]}"
    done
    for index in "${!pids[@]}"; do await "${pids[index]}"; done
    rm -rf -- "$discovery"
}

await() {
    local deadline=$((SECONDS + 60))
    while kill -0 "$1" 2>/dev/null && ((SECONDS < deadline)); do sleep 0.1; done
    kill -KILL -- "-$1" 2>/dev/null || true
}

discovery=$(mktemp -d)
trap stop EXIT
trap 'exit 0' INT TERM
"""
_WATCH = """\
while sleep 0.5; do
    for index in "${!pids[@]}"; do
        if ! kill -0 "${pids[index]}" 2>/dev/null; then
            echo "launch.sh: ${names[index]} has ended; its own error is above" >&2
            exit 1
        fi
    done
done
"""


def shell_files(deployment: Deployment) -> dict[str, str]:
    if not backend_of(deployment).runs_model:
        deployment = msgspec.structs.replace(deployment, checkpoint=f"./{EMULATED_MODEL}")
    workers = processes.workers(deployment, ".")
    sections = [
        _START.format(title=title_of(deployment), key_file=KEY_FILE_VARIABLE),
        _settings(deployment, len(workers)),
        _preparation(deployment),
        _FUNCTIONS,
        _environment(deployment),
        _starts(deployment, workers),
        _WATCH,
    ]
    return {FILE: "\n".join(filter(None, sections)), **processes.config_files(deployment)}


def _settings(deployment: Deployment, num_workers: int) -> str:
    python = sys.executable if IS_LINUX else "python3"  # or else it runs on another machine
    lines = [f"python=${{SPLITSERVE_PYTHON:-{_quoted(python)}}}"]
    if backend_of(deployment).image:
        given = os.path.expanduser(deployment.worker_python or "")
        if "/" in given:  # the launcher runs in its own folder
            given = os.path.abspath(given)
        default = _quoted(given) if given else "$python"
        lines.append(f"worker_python=${{SPLITSERVE_WORKER_PYTHON:-{default}}}")
    lines.append(f"num_workers={num_workers}")
    if needs_key(deployment.network):
        required = f"${{{KEY_VARIABLE}:?set it to the key that clients must send}}"
        lines.append(f': "${{{KEY_FILE_VARIABLE}:-{required}}}"')
    lines.append(f"export -n {' '.join(_SECRETS)}  # only what checks the key is given it")
    return _text(lines)


def _preparation(deployment: Deployment) -> str:
    """What can fail before any process has started."""
    kind = backend_of(deployment).device_kind(deployment.device)
    if kind is None:
        return ""
    arguments = f"{kind} {processes.fleet(deployment)} --device {deployment.device}"
    if processes.shares_devices(deployment):
        arguments += f" --most {deployment.num_devices * deployment.replicas}"
    elif kind == "gpu":
        arguments += " --exclusive"
    name = "checkpoint" if backend_of(deployment).image else "_"  # our own workers find it again
    return _text(
        [
            "# Each worker's devices, chosen from those of the machine that this runs on.",
            f'assigned=$("$python" -P -m deploy.targets.devices {arguments})',
            'mapfile -t devices <<<"$assigned"',
            f'{name}=$("$python" {shlex.join(download_arguments(deployment.checkpoint, "."))})',
        ]
    )


def _environment(deployment: Deployment) -> str:
    backend = backend_of(deployment)
    settings = dynamo_environment(deployment.network, Path())
    lines = [
        f"export {name}=" + ("$discovery" if name == "DYN_FILE_KV" else shlex.quote(value))
        for name, value in settings.items()
    ]
    if backend.unset_prefixes:
        names = " ".join(f'"${{!{prefix}@}}"' for prefix in backend.unset_prefixes)
        kept = "".join(f"[[ $name == {name} ]] || " for name in backend.kept_variables)
        lines += [
            f"# {backend.title} fails to start under these.",
            f'for name in {names}; do {kept}unset "$name"; done',
        ]
    return _text([*lines, "export PYTHONUNBUFFERED=1", 'ulimit -n "$(ulimit -Hn)"'])


def _starts(deployment: Deployment, workers: list[processes.Process]) -> str:
    kind = backend_of(deployment).device_kind(deployment.device)
    lines = []
    for index, worker in enumerate(workers):
        devices = f'"${{devices[{index}]}}"'
        variables = [f"CUDA_VISIBLE_DEVICES={devices}"] if kind == "gpu" else []
        pinning = f"taskset -c {devices} " if kind == "cpu" else ""
        lines.append(_start(deployment, worker, variables, pinning))
    for process in processes.front(deployment, "."):
        variables = [f"{name}=${{{name}:-}}" for name in _SECRETS if process.name == "frontend"]
        for each in processes.copies(deployment, process):
            lines.append(_start(deployment, each, variables, ""))
    return _text(lines)


def _start(
    deployment: Deployment, process: processes.Process, variables: list[str], pinning: str
) -> str:
    assignments = [
        *(f"{name}=${{{name}:-{_quoted(value)}}}" for name, value in process.defaults.items()),
        *(f"{name}={shlex.quote(value)}" for name, value in process.environment.items()),
        *variables,
    ]
    python = '"$worker_python"' if process.image else '"$python"'
    start = f"start {process.name} {shlex.join(processes.watchdog_options(deployment, process))}"
    words = with_folder([*map(shlex.quote, process.arguments)], '"$checkpoint"')
    command = f"{start} {pinning}{python} {' '.join(words)}"
    return " \\\n    ".join([*assignments, command])


def _quoted(text: str) -> str:
    """In quotes always: inside `${...}` even a bare word may mean something."""
    return "'" + text.replace("'", "'\\''") + "'"


def _text(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
