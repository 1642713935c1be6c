"""NVIDIA's mock workers, behind our supervisor and router, by the path that starts its real ones.

The mocker makes tokens up, so these tests count them. `test_handlers.py` compares them.
"""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import msgspec
import pytest

from deploy.launch import launched
from splitserve.config.deployment import Network
from splitserve.errors import RunFailed
from tests.deploy.deployments import AWKWARD, deployment_of
from tests.deploy.endpoint import models, tokens
from tests.deploy.nvidia import install_nvidia_smi, needs_ai_dynamo, write_python

pytestmark = needs_ai_dynamo


@pytest.fixture
def split(tmp_path, monkeypatch, tiny_model):
    install_nvidia_smi(tmp_path, monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,4,6,7")
    return deployment_of(
        "1P+1D",
        model=AWKWARD,
        checkpoint=str(tiny_model),
        num_devices=3,
        network=Network(port=0),
        worker_python=write_python(tmp_path, "mocker_python"),
    )


def test_a_split_serves_and_changes_its_layout_under_load(split, tmp_path):
    with launched(split, tmp_path / AWKWARD) as running:
        assert models(running.url) == [AWKWARD]
        assert len(tokens(running.url, AWKWARD, [7] * 100, 20)) == 20
        status = running.status()
        assert (status.router.completed, status.router.local_prefills) == (1, 0)
        assert [(each.role, each.blocks_free) for each in status.workers] == [
            ("prefill", None),
            ("decode", None),
        ]
        assert {each.devices for each in status.workers} == {("6",), ("7",)}  # on one switch
        log = (tmp_path / AWKWARD / "logs/decode-0.log").read_text()
        assert f"on GPUs {status.workers[1].devices[0]}" in log

        done = Event()

        def load():
            lengths = []
            while not done.wait(0.05):
                lengths.append(len(tokens(running.url, AWKWARD, [7] * 100, 20)))
            return lengths

        with ThreadPoolExecutor() as threads:
            answered = threads.submit(load)
            try:
                running.resplit(msgspec.structs.replace(split, groups=deployment_of("2A").groups))
            finally:
                done.set()
        assert set(answered.result()) == {20}
        after = running.status()
        assert [(each.role, each.state) for each in after.workers] == [("aggregated", "ready")] * 2
        assert len(tokens(running.url, AWKWARD, [7] * 100, 20)) == 20


def test_a_worker_that_cannot_load_stops_everything_with_its_own_error(split, tmp_path):
    failing = deployment_of("1P+1D", engine={"extra": {"fail_with": "CUDA out of memory"}})
    deployment = msgspec.structs.replace(split, groups=(split.groups[0], failing.groups[1]))
    message = r"decode-0 failed: RuntimeError: CUDA out of memory \(see .*decode-0\.log\)"
    with pytest.raises(RunFailed, match=message), launched(deployment, tmp_path):
        pass
