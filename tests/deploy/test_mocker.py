"""NVIDIA's mock workers, behind our supervisor and router, by the path that starts its real ones.

The mocker makes tokens up, so these tests count them. `test_handlers.py` compares them.
"""

import contextlib
import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psutil
import pytest
from msgspec.structs import replace

from deploy import processes
from deploy.launch import launched
from harness.endpoint_status import ask_endpoint
from splitserve.config.deployment import Network
from splitserve.errors import RunFailed
from splitserve.files import write_atomically
from splitserve.runtime.identity import LABEL_VARIABLE
from tests.deploy.deployments import AWKWARD, deployment_of
from tests.deploy.endpoint import models, tokens, until
from tests.deploy.nvidia import install_nvidia_smi, needs_ai_dynamo, write_python
from tests.tiny_model import write_tiny_model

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
        seen = ask_endpoint(running.url)
        assert (seen.ready, seen.router.completed) == (True, 1)
        assert [each.role for each in seen.workers] == ["prefill", "decode"]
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
                running.resplit(replace(split, groups=deployment_of("2A").groups))
            finally:
                done.set()
        assert set(answered.result()) == {20}
        after = running.status()
        assert [(each.role, each.state) for each in after.workers] == [("aggregated", "ready")] * 2
        assert len(tokens(running.url, AWKWARD, [7] * 100, 20)) == 20


def test_workers_of_another_model_or_kv_layout_are_refused(split, tmp_path):
    """Each is started as another machine would start it, or by hand and so with no label."""
    tuned = write_tiny_model(tmp_path / "tuned", seed=1)
    other = shutil.copytree(split.checkpoint, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rope_theta": 123.0}))

    def changed(**engine):
        return replace(split, groups=deployment_of("1P+1D", engine=engine).groups)

    joiners = [
        ("weights_digest", replace(split, checkpoint=str(tuned)), True),
        ("kv_precision", changed(kv_dtype="bf16"), True),
        ("choice of engine keys", changed(extra={"dtype": "float16"}), True),
        ("config.json", replace(split, checkpoint=str(other)), False),
        ("block_size", changed(block_size=64), False),
        (
            None,
            replace(split, checkpoint=str(shutil.copytree(split.checkpoint, tuned / "a"))),
            True,
        ),
    ]
    with launched(split, tmp_path) as running, contextlib.ExitStack() as stack:
        ours = psutil.Process(running.status().workers[1].pid).environ()
        del ours["DYN_SYSTEM_PORT"], ours[LABEL_VARIABLE]  # its mark stays, for the reaper
        for index, (_, deployment, has_label) in enumerate(joiners):
            for name, text in processes.config_files(deployment).items():
                write_atomically(tmp_path / str(index) / name, text)
            worker = processes.workers(deployment, str(tmp_path / str(index)))[-1]
            command = [split.worker_python, *worker.arguments]
            environment = ours | (worker.environment if has_label else {})
            process = subprocess.Popen(command, env=environment, start_new_session=True)
            stack.callback(stack.enter_context(process).kill)

        def router():
            return running.status().router

        until(lambda: (len(router().refused_workers), router().decode_workers) == (5, 2))
        reasons = {re.search("its (.*?) is ", line)[1] for line in router().refused_workers}
        assert reasons == {reason for reason, _, _ in joiners[:-1]}


def test_a_worker_that_cannot_load_stops_everything_with_its_own_error(split, tmp_path):
    failing = deployment_of("1P+1D", engine={"extra": {"fail_with": "CUDA out of memory"}})
    deployment = replace(split, groups=(split.groups[0], failing.groups[1]))
    message = r"decode-0 failed: RuntimeError: CUDA out of memory \(see .*decode-0\.log\)"
    with pytest.raises(RunFailed, match=message), launched(deployment, tmp_path):
        pass
