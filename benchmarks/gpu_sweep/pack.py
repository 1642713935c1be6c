"""Pack the serving stack for a GPU machine that has no network, and little room for files."""

import argparse
import lzma
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from benchmarks.gpu_check.command import exit_code_of
from harness.mlperf.progress import to_stderr
from harness.plan.costs.gpus import GPUS
from splitserve.errors import RunFailed

_ROOT = Path(__file__).parents[2]
# What a machine that is set up for torch lacks. docs/gpu.md lists what it must have.
_WHEELS = (
    *("ai-dynamo-runtime", "nixl-cu12", "aiconfigurator-core", "mlcommons-loadgen"),
    *("blake3", "cffi", "cryptography", "httptools", "llguidance", "msgspec", "pyzmq"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection"),
)
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 32)))
# NIXL's bindings, and the plug-ins that it loads for a transfer within one machine.
_NIXL_ENTRIES = (
    "nixl_cu12/_bindings*.so",
    "**/libplugin_UCX.so",
    "nixl_cu12.libs/ucx/libuc[mt]_cuda.so*",
    "nixl_cu12.libs/ucx/libuct_cma.so*",
)
_FILTERS = ({"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 9, "lc": 2, "pb": 0})


def stage(site: Path, python_version: str, tables: list[str]) -> None:
    """Unpack the pinned wheels into `site`, and remove what the sweep never loads."""
    with tempfile.TemporaryDirectory() as wheels:
        _run(
            *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"),
            *("--constraint", _ROOT / "constraints.txt", "--python-version", python_version),
            *(f"--platform={each}" for each in _PLATFORMS),
            *("--dest", wheels, *_WHEELS),
        )
        for wheel in Path(wheels).iterdir():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
    _trim_nixl(site)
    _trim_tables(site / "aiconfigurator_core", tables)
    # The other libraries were edited after linking, and `strip` can break those.
    _run("strip", *site.glob("dynamo/*.so"), *site.glob("cryptography/**/*.so"))


def _trim_nixl(site: Path) -> None:
    entries = [path for pattern in _NIXL_ENTRIES for path in site.glob(pattern)]
    linked = map(Path, re.findall(r"=> (/.*) \(0x", _run("ldd", *entries)))
    kept = {path.resolve() for path in (*entries, *linked)}
    for path in site.glob("*nixl*/**/*.so*"):
        if path.resolve() not in kept:
            path.unlink()
    for folder in (*site.glob("nixl*.data"), *site.glob("nixl*.scripts")):
        shutil.rmtree(folder)


def _trim_tables(package: Path, tables: list[str]) -> None:
    """The planner finds the package by its `__init__.py`, and reads only its data."""
    kept = {package / "__init__.py"}
    for table in tables:
        for kernel in ("gemm", "attention"):
            kept.update(package.glob(f"systems/data/{table}/{kernel}/trtllm/*/*.parquet"))
    for path in package.rglob("*"):
        if path.is_file() and path not in kept:
            path.unlink()


def _run(*command: str | Path) -> str:
    try:
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout
    except FileNotFoundError as error:
        raise RunFailed(f"packing needs {command[0]}, which is not installed") from error
    except subprocess.CalledProcessError as error:
        raise RunFailed(f"{command[0]} failed: {error.stderr.strip()[-1000:]}") from error


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_sweep.pack", description=__doc__
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE")
    parser.add_argument("--python-version", required=True, help="of the other machine")
    parser.add_argument("--devices", nargs="+", required=True, choices=GPUS, help="to plan for")
    arguments = parser.parse_args()
    out: Path = arguments.out
    with tempfile.TemporaryDirectory() as name:
        site, packed = Path(name, "site"), Path(name, out.name)
        stage(site, arguments.python_version, [GPUS[each].table for each in arguments.devices])
        to_stderr("Compressing, which takes a few minutes.")
        with (
            lzma.open(packed, "wb", filters=_FILTERS) as file,
            tarfile.open(fileobj=file, mode="w") as archive,
        ):
            for path in sorted(filter(Path.is_file, site.rglob("*"))):
                archive.add(path, path.relative_to(site))
        out.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(packed, out)
    to_stderr(f"Wrote {out}: {out.stat().st_size / 2**20:.1f} MiB.")
    return 0


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
