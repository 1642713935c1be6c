"""Compiling and caching the kernels, and what a worker's process has to load."""

import hashlib
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from splitserve.engine.cpu import compiled
from splitserve.engine.cpu.target import FEATURES, LANES
from splitserve.engine.load import load_runner
from splitserve.engine.runner import Chunk
from tests.splitserve.engine.checkpoints import GREEDY, SHAPES, write_checkpoint

ROOT = Path(__file__).parents[3]
WORKER = """
import hashlib, sys
from pathlib import Path
from splitserve.engine.checkpoint import open_checkpoint
from splitserve.engine.cpu.runner import CpuRunner
from splitserve.engine.load import load_runner
from splitserve.engine.runner import Chunk, Sampling
digest = hashlib.sha256()
load_runner(Path(sys.argv[1]), weights="bf16", num_blocks=8, block_size=16)
checkpoint = open_checkpoint(Path(sys.argv[1]))
for fast in (False, True):
    runner = CpuRunner(checkpoint, 8, 16, int8=fast, bf16_kv=fast, amx=False, vnni=False)
    start = 0
    for count in range(1, 16):
        chunk = Chunk(list(range(count)), start, list(range(8)), Sampling())
        digest.update(runner.logits([chunk]).tobytes())
        start += count
print(digest.hexdigest(), *{"torch", "numba"} & set(sys.modules))
"""


def start_worker(model, **variables):
    command = [sys.executable, "-c", WORKER, model]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **pipes)


def test_workers_of_either_vector_width_agree_and_compile_once(tmp_path):
    model = write_checkpoint(tmp_path / "model", **SHAPES["grouped-bf16"])
    expected, _ = start_worker(model).communicate()
    assert len(expected.split()) == 1, "a worker imported torch or numba"

    other = {"SPLITSERVE_LANES": str(24 - LANES), "XDG_CACHE_HOME": str(tmp_path)}
    # These also compile as on a CPU without AMX and VNNI, where their instructions would be fatal.
    other["NUMBA_CPU_FEATURES"] = re.sub(r"\+(amx|avx512vnni)", r"-\1", FEATURES)
    workers = [start_worker(model, **other) for _ in range(3)]
    compilers = set()
    while all(worker.poll() is None for worker in workers):
        compilers |= {
            child for worker in workers for child in psutil.Process(worker.pid).children()
        }
        time.sleep(0.2)
    assert [worker.communicate() for worker in workers] == [(expected, "")] * 3
    assert len(compilers) == 1


def test_the_compiler_stops_when_its_worker_has_gone():
    command = [sys.executable, "-m", "splitserve.engine.cpu.kernels"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as compiler:
        compiler.stdout.close()
        assert compiler.stderr.read() == b"", "it went on until it had something to write"
    assert compiler.returncode == 1


@pytest.fixture
def compilations(monkeypatch):
    """Stands in for the compiler, which takes seconds. Counts its runs."""
    runs = []
    monkeypatch.setattr(compiled, "_compile", lambda: runs.append(1) or b"object code")
    return runs


@pytest.mark.parametrize("damage", [b"", b"junk", hashlib.sha256(b"a").digest() + b"b"])
def test_a_damaged_cache_is_replaced(tmp_path, compilations, damage):
    compiled.cached_code(tmp_path)
    (path,) = tmp_path.glob("*.bin")
    path.write_bytes(damage)
    assert [compiled.cached_code(tmp_path) for _ in range(2)] == [b"object code"] * 2
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, compilations, caplog):
    (tmp_path / "file").touch()
    assert compiled.cached_code(tmp_path / "file" / "kernels") == b"object code"
    assert "cannot be cached" in caplog.text
    assert len(compilations) == 1


def test_python_runs_while_the_kernels_do(tiny_model):
    """The first layer's KV is seen written and the last layer's not yet: we are inside the pass."""
    runner = load_runner(tiny_model, weights="bf16", num_blocks=256, block_size=16)
    chunk = Chunk([5] * 200, 3800, list(range(256)), GREEDY)
    block, seen = runner.pool[240], threading.Event()

    def step_until_seen():
        for _ in range(300):
            if not seen.is_set():
                block[:] = 0
                runner.run([chunk])

    with ThreadPoolExecutor(1) as thread:
        steps = thread.submit(step_until_seen)
        while not steps.done():
            first, last = block[:, 0].tolist()
            if first and not last:
                seen.set()
        steps.result()
    assert seen.is_set()
