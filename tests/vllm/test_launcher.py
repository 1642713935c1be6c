"""What `deploy --target shell` writes, run with real vLLM from a hub id."""

import subprocess

import psutil

from harness.cli.main import main
from tests.deploy.endpoint import models, tokens, until
from tests.deploy.served import MODEL, STARTUP_S, eventually, is_alive
from tests.deploy.targets.written import two_free_ports


def test_a_written_split_answers_and_leaves_no_process(vllm_python, tokenizer, tmp_path):
    port = two_free_ports()
    flags = f"--backend vllm --layout 1P+1D --oversubscribe --port {port} --max-seq-len 1024"
    flags += f" --kv-blocks 64 --served-model-name {MODEL} --target shell"
    assert (
        main(["deploy", *flags.split(), "--worker-python", vllm_python, "--out", str(tmp_path)])
        == 0
    )
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([tmp_path / "launch.sh"]) as launcher:
        try:
            assert until(lambda: launcher.poll() or models(url), STARTUP_S) == [MODEL]
            family = psutil.Process(launcher.pid).children(recursive=True)
            answer = tokens(url, MODEL, tokenizer.encode("one, two, three,").ids, 4)
            assert tokenizer.decode(answer) == " four, five,"
        finally:
            launcher.terminate()
        assert launcher.wait(120) == 0
    eventually(lambda: not any(map(is_alive, family)), 10)
