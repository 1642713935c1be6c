"""Under --oversubscribe, workers share the devices that were planned, and leave the rest alone."""

import os
import re
import subprocess
import sys

import pytest
import yaml

from deploy.processes import fleet
from deploy.supervisor.devices import Devices
from tests.deploy.deployments import deployment_of
from tests.deploy.nvidia import install_nvidia_smi
from tests.deploy.targets.written import written


def by_serve(deployment, folder):
    return [",".join(each) for each in Devices(deployment, fleet(deployment).pools).first_placement]


def by_shell(deployment, folder):
    script = (written(deployment, "shell", folder) / "launch.sh").read_text()
    words = re.search(r"-m deploy\.targets\.devices [^)]*", script)[0].split()
    return subprocess.check_output([sys.executable, *words], text=True).split()


def by_compose(deployment, folder):
    text = (written(deployment, "compose", folder) / "compose.yaml").read_text()
    settings = (each.get("environment", {}) for each in yaml.safe_load(text)["services"].values())
    return [each["CUDA_VISIBLE_DEVICES"] for each in settings if each.get("CUDA_VISIBLE_DEVICES")]


@pytest.mark.parametrize("placed", [by_serve, by_shell, by_compose])
@pytest.mark.parametrize(
    ("layout", "num_devices", "expected"), [("1P+1D", 1, ["1", "1"]), ("1P+2D", 2, ["1", "3", "1"])]
)
def test_no_further_gpu_is_taken(tmp_path, monkeypatch, placed, layout, num_devices, expected):
    install_nvidia_smi(tmp_path, monkeypatch, count=4, products=("NVIDIA L40S", "NVIDIA H200"))
    deployment = deployment_of(layout, device="h200", num_devices=num_devices)
    assert placed(deployment, tmp_path / "out") == expected


@pytest.mark.parametrize("placed", [by_serve, by_shell])
def test_no_further_core_is_taken(tmp_path, placed):
    deployment = deployment_of("1P+1D", backend="embedded", device="cpu", num_devices=1)
    assert placed(deployment, tmp_path) == [str(min(os.sched_getaffinity(0)))] * 2
