"""`make gpu-sweep`: whole runs on the CPU, and the full-size plans for GPUs that are not here."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks.gpu_sweep import plans
from benchmarks.gpu_sweep.checkpoint import write_random_checkpoint
from benchmarks.gpu_sweep.gpu import Gpu, take_first_gpu
from benchmarks.gpu_sweep.results import Results
from deploy.supervisor.devices import Devices
from harness.plan.api import plan
from harness.workload.load import load_workload
from splitserve.engine.checkpoint import open_checkpoint
from splitserve.errors import BadInput
from splitserve.files import read_json
from tests.deploy.nvidia import install_nvidia_smi

COMMAND = [sys.executable, "-m", "benchmarks.gpu_sweep"]
ROOT = Path(__file__).parents[2]
WEIGHT_BYTES, TOKEN_BYTES = 16.06e9, 131072
# A CUDA context takes about 0.6 GB of the memory that a card has.
H100 = Gpu(name="NVIDIA H100 80GB HBM3", sm=90, free_bytes=84_400_000_000)
H200 = Gpu(name="NVIDIA H200", sm=90, free_bytes=149_500_000_000)
RTX_PRO = Gpu(
    name="NVIDIA RTX PRO 6000 Blackwell Server Edition", sm=120, free_bytes=101_300_000_000
)
L40S = Gpu(name="NVIDIA L40S", sm=89, free_bytes=47_100_000_000)
RTX_4090 = Gpu(name="NVIDIA GeForce RTX 4090", sm=89, free_bytes=24_800_000_000)


@pytest.fixture
def start(tmp_path):
    """Starts the command with no GPU. It must leave no process, and no temporary file."""
    temporary, started = tmp_path / "tmp", []
    temporary.mkdir()

    def start(*flags):
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(temporary)}
        command = [*COMMAND, "--out", tmp_path / "out.json", *flags]
        started.append(
            subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
        )
        return started[-1]

    def left_behind():
        processes = psutil.process_iter(["environ"])
        return [p for p in processes if (p.info["environ"] or {}).get("TMPDIR") == str(temporary)]

    yield start
    for process in started:
        with process:
            process.terminate()
    give_up_s = time.monotonic() + 5  # a log's writer ends just after its process
    while left_behind() and time.monotonic() < give_up_s:
        time.sleep(0.05)
    assert left_behind() == []
    assert list(temporary.iterdir()) == []


def test_without_a_gpu_both_layouts_are_measured_on_the_cpu(start, tmp_path):
    run = start()
    text = run.communicate()[0]
    assert "There is no GPU" in text
    results = read_json(tmp_path / "out.json", Results)
    whole, split = results.layouts
    assert results.error is None and whole.best and whole.best.num_queries >= 44
    assert whole.planned_limit.basis == "predicted"
    [trial] = split.trials
    assert trial.found.stages.handoff_ms > 0
    assert run.returncode == (0 if trial.found.valid else 1)  # a busy machine may be too slow
    for each in (*whole.trials, trial):
        assert (each.found.basis, each.predicted.basis) == ("measured", "predicted")
        assert each.found.qps == pytest.approx(each.predicted.qps)
    show = [*COMMAND, "--show", tmp_path / "out.json"]
    assert subprocess.run(show, cwd=ROOT, capture_output=True, text=True).stdout == text


def test_ctrl_c_keeps_what_was_measured(start, tmp_path):
    run, out = start(), tmp_path / "out.json"
    while not (out.exists() and any(each.trials for each in read_json(out, Results).layouts)):
        assert run.poll() is None
        time.sleep(0.05)
    run.send_signal(signal.SIGINT)
    assert run.wait(20) == 1
    results = read_json(out, Results)
    assert results.error == "it was interrupted" and results.layouts[0].trials


def test_the_budget_stops_even_planning(start, tmp_path):
    assert start("--budget", "0.3s").wait(20) == 1
    assert read_json(tmp_path / "out.json", Results).error == "the budget ran out"


def test_random_weights_keep_their_inputs_variance_and_repeat_no_row(tmp_path):
    write_random_checkpoint(tmp_path / "random", plans.shape_for(None))
    matrix = open_checkpoint(tmp_path / "random").layer(1, "mlp.down_proj").read().astype(float)
    assert matrix.var() * matrix.shape[1] == pytest.approx(1, rel=0.05)
    assert len(np.unique(matrix, axis=0)) == len(matrix)


def plan_for(gpu, tmp_path, *, split=False):
    spec = plans.aggregated_spec(gpu, tmp_path)
    spec = plans.split_spec(spec) if split else spec
    workload = load_workload(spec)
    return spec, workload, plans.planned(spec, workload, gpu)


def spare_bytes(gpu, deployment):
    """For each worker, beside its weights and its pool."""
    engines = [group.engine for group in deployment.groups]
    num_tokens = sum(engine.num_blocks * engine.block_size for engine in engines)
    return (gpu.free_bytes - num_tokens * TOKEN_BYTES) / len(engines) - WEIGHT_BYTES


@pytest.mark.parametrize("gpu", [H100, H200, RTX_PRO, L40S], ids=lambda gpu: gpu.planned_as)
def test_an_idle_gpu_gets_the_planners_pool_and_holds_a_split(gpu, tmp_path):
    spec, workload, whole = plan_for(gpu, tmp_path)
    unlimited = plan(spec, workload).layouts[0].groups[0]
    assert whole.deployment.groups[0].engine.num_blocks == unlimited.engine.num_blocks
    assert spare_bytes(gpu, whole.deployment) > 3e9
    spec, workload, split = plan_for(gpu, tmp_path, split=True)
    assert 3e9 < spare_bytes(gpu, split.deployment) < 8e9
    qps = plans.split_rate(spec, split.deployment, workload, whole.limit.qps)
    assert plans.prediction(spec, split.deployment, workload, qps).valid


def test_a_small_unknown_gpu_gets_a_smaller_pool_and_no_split(tmp_path):
    assert not RTX_4090.is_in_catalogue
    *_, whole = plan_for(RTX_4090, tmp_path)
    assert 3e9 < spare_bytes(RTX_4090, whole.deployment) < 5e9 and whole.limit.valid
    with pytest.raises(BadInput, match=r"1P\+1D does not fit the 24.8 GB"):
        plan_for(RTX_4090, tmp_path, split=True)


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    """Stand-ins for `nvidia-smi`, and for a torch that reports the GPU that it is shown."""
    install_nvidia_smi(tmp_path, monkeypatch, count=2, products=("NVIDIA H200", "NVIDIA H100 PCIe"))
    (tmp_path / "torch.py").write_text(
        "import os\n"
        "class cuda:\n"
        "    names = {'0': 'NVIDIA H200', '1': 'NVIDIA H100 PCIe'}\n"
        "    get_device_name = lambda: cuda.names[os.environ['CUDA_VISIBLE_DEVICES']]\n"
        "    get_device_capability = lambda: (9, 0)\n"
        "    mem_get_info = lambda: (84_000_000_000, 85_000_000_000)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")


def test_both_workers_get_the_first_visible_gpu(two_gpus, tmp_path):
    gpu = take_first_gpu()
    assert (gpu.name, gpu.planned_as, gpu.is_in_catalogue) == ("NVIDIA H100 PCIe", "h100", False)
    deployment = plan_for(gpu, tmp_path, split=True)[2].deployment
    assert Devices(deployment, deployment.layout.pools).first_placement == [("1",), ("1",)]


def test_a_torch_without_cuda_is_refused(two_gpus, tmp_path):
    (tmp_path / "torch.py").write_text("raise AssertionError('not compiled with CUDA')")
    with pytest.raises(BadInput, match=r"cannot use GPU 1 .*not compiled with CUDA"):
        take_first_gpu()
