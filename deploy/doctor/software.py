"""Checks of package versions, the workers' Python, the cores and the descriptor limit."""

import os
import re
import resource
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from deploy.backends import Backend
from deploy.doctor.findings import Check
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec

# The frontend, the router and the load generator each hold up to two for a stream, and eight GPUs
# carry about 5,000 streams.
_ENOUGH_DESCRIPTORS = 16384
_PIN = re.compile(r"([\w.-]+)==([\w.]+)(; sys_platform == .linux.)?")
# Importing an engine takes many seconds, so only its metadata is read.
_LIST_VERSIONS = """
import sys
from importlib import metadata
for name in sys.argv[1:]:
    try:
        print("version", name, metadata.version(name))
    except metadata.PackageNotFoundError:
        pass
"""


def check_packages() -> Check:
    pins = [pin for line in metadata.requires("splitserve") or () if (pin := _PIN.fullmatch(line))]
    found = {pin[1]: _installed(pin[1]) for pin in pins}
    wrong = [
        f"{pin[1]} is {found[pin[1]]}, not {pin[2]}" for pin in pins if found[pin[1]] != pin[2]
    ]
    if wrong:
        return Check("packages", "warning", "; ".join(wrong), "Run `make install` again.")
    return Check("packages", "ok", ", ".join(f"{name} {found[name]}" for name in found))


def check_descriptors() -> Check:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # our processes raise the soft limit
    if most == resource.RLIM_INFINITY or most >= _ENOUGH_DESCRIPTORS:
        return Check("descriptors", "ok", f"a process may open {most:,} files")
    return Check(
        "descriptors",
        "warning",
        f"a process may open {most:,} files, enough for about {most // 2:,} streams",
        "Raise the hard limit: `nofile` in /etc/security/limits.conf, `LimitNOFILE=` in systemd, "
        "or `--ulimit nofile=65536` in Docker.",
    )


def check_cores(spec: Spec) -> Check:
    cores = len(os.sched_getaffinity(0))
    wanted = max((parse_layout(layout).num_devices for layout in spec.layouts), default=1)
    if wanted <= cores or spec.oversubscribe or spec.etcd:
        return Check("cores", "ok", f"{cores} usable")
    remedy = "Choose a smaller layout, pass --oversubscribe, or name GPUs with --device."
    return Check("cores", "fault", f"the spec needs {wanted}, and there are {cores}", remedy)


def check_compiler() -> Check:
    """Triton compiles a small C module when a GPU kernel is first used."""
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    compiler = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
    if compiler and has_headers:
        return Check("compiler", "ok", compiler)
    detail = f"Triton's kernels need {'Python.h' if compiler else 'a C compiler'}, which is missing"
    return Check("compiler", "fault", detail, "Install gcc and Python's headers (python3-dev).")


def check_worker_python(backend: Backend, worker_python: str | None) -> Check:
    python = os.path.expanduser(worker_python or sys.executable)
    remedy = f"Run inside {backend.image}, and name its Python with --worker-python."
    try:
        listed = subprocess.run(
            [python, "-c", _LIST_VERSIONS, *backend.packages],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | {"PYTHONSAFEPATH": "1"},
            timeout=30,
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = error.strerror if isinstance(error, OSError) else "no answer in 30 s"
        return Check("worker python", "fault", f"cannot run {python}: {reason}", remedy)
    found = dict(re.findall(r"^version (\S+) (\S+)$", listed, re.MULTILINE))
    wanted = backend.packages
    if missing := [name for name in wanted if name not in found]:
        return Check("worker python", "fault", f"{python} lacks {' and '.join(missing)}", remedy)
    detail = f"{python} has " + " and ".join(f"{name} {found[name]}" for name in wanted)
    if any(found[name].partition("+")[0] != version for name, version in wanted.items()):
        detail += f", but our flags and keys are those of {' and '.join(wanted.values())}"
        return Check("worker python", "warning", detail, remedy)
    return Check("worker python", "ok", detail)


def _installed(package: str) -> str:
    try:
        return metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        return "missing"
