import json
import re
import subprocess
import sys
from importlib import metadata

import pytest
import yaml

from harness.cli.main import main
from tests.deploy.targets.test_image import normal

FLAGS = "deploy --model llama3.1-8b --device h100 --backend vllm --workload 2000:20 --autoscale"
CLUSTER = "--target kubernetes --worker-resource rdma/ib=1 --link network"


def test_the_pools_get_adapters_and_a_router_opens_at_any_size(tmp_path):
    flags = f"{FLAGS} {CLUSTER} --layout 2P+3A --devices 9 --min-devices 2"
    assert main([*flags.split(), "--out", str(tmp_path)]) == 0
    graph, *others = yaml.safe_load_all((tmp_path / "kubernetes.yaml").read_text())
    pools = {c["name"]: c["replicas"] for c in graph["spec"]["components"] if "scalingAdapter" in c}
    assert pools == {"prefill": 2, "aggregated": 3}
    files = {name: text for each in others for name, text in each.get("data", {}).items()}
    served, settings = (json.loads(files[name]) for name in ("deployment.json", "autoscaling.json"))
    assert [group["pool"]["count"] for group in served["groups"]] == [0, 1]
    assert [settings[key] for key in ("least_devices", "most_devices", "start_s")] == [2, 9, 120]

    program = (
        "import sys, harness.autoscale.kubernetes, harness.plan.simulator.run; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    owners = metadata.packages_distributions()
    imported = {normal(owner) for name in modules for owner in owners.get(name, ())}
    ours = {
        re.split(r"[^\w.-]", line)[0]
        for line in metadata.requires("splitserve")
        if "extra" not in line
    }
    pinned = {line.split("==")[0] for line in (tmp_path / "requirements.txt").read_text().split()}
    assert {"numba"} <= imported & ours <= pinned


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--target compose --layout 2A --devices 4", "for --target kubernetes"),
        (f"{CLUSTER} --layout 2A", "give the most devices"),
        (f"{CLUSTER} --layout 6A --devices 4", "raise --devices"),
        (f"{CLUSTER} --layout 2A --devices 4 --router dynamo", "our router's counters"),
    ],
)
def test_what_cannot_be_autoscaled_is_refused(tmp_path, capsys, flags, words):
    assert main([*f"{FLAGS} {flags}".split(), "--out", str(tmp_path / "out")]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()
