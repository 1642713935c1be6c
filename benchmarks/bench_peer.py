"""`splitserve bench`'s mean TTFT and TPOT beside those of `vllm bench serve`, on one vLLM server.

The two clients run at the same time with the same load, so both meet the same steps whatever the
machine does. Answers vary in length, or one client would always arrive just after the other.
"""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import vllm_peer, vllm_server
from benchmarks.peer_processes import Setting, arguments
from benchmarks.table import Row, record
from splitserve.config.spec import DEFAULT_MODEL

PROMPT, ANSWER = 64, 12  # an answer has half as many tokens more or fewer
CLIENTS, QUERIES = 2, 300  # of each tool


@contextmanager
def started(command: list[str], first_words: str) -> Iterator[subprocess.Popen[str]]:
    """Enter once the tool says that it is about to send. Leave once it has ended."""
    said = ""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as tool:
        try:
            assert tool.stdout
            while first_words not in said and (line := tool.stdout.readline()):
                said += line
            if first_words in said:
                yield tool
            said += tool.stdout.read()
            if tool.wait() or first_words not in said:
                raise SystemExit(f"{said[-3000:]}\nfailed: {' '.join(command)}")
        finally:
            tool.kill()


def our_command(url: str, folder: Path) -> list[str]:
    options = {
        "--url": url,
        "--workload": f"{PROMPT}:{ANSWER // 2}-{ANSWER * 3 // 2}",
        "--concurrency": CLIENTS,
        "--min-queries": QUERIES,
        "--out": folder,
    }
    return [str(Path(sys.executable).with_name("splitserve")), "bench", *arguments(options)]


def peer_command(url: str, result: Path) -> list[str]:
    options = {
        "--base-url": url,
        "--model": DEFAULT_MODEL,
        "--tokenizer": vllm_peer.model(DEFAULT_MODEL, vllm_peer.KINDS[0]),
        "--dataset-name": "random",
        "--random-input-len": PROMPT,
        "--random-output-len": ANSWER,
        "--random-range-ratio": json.dumps({"input": 0, "output": 0.5}),
        "--temperature": 0,
        "--max-concurrency": CLIENTS,
        "--num-prompts": QUERIES,
        "--num-warmups": 8,
        "--result-filename": result,
    }
    words = ["vllm.entrypoints.cli.main", "bench", "serve", *arguments(options)]
    return vllm_peer.command(1, *words, "--ignore-eos", "--save-result", "--disable-tqdm")


def main() -> None:
    setting = Setting({"weights": vllm_peer.KINDS[0]}, 1, 1, 2048)
    with (
        vllm_server.peer(DEFAULT_MODEL, stream_interval=1).serving(setting) as url,
        tempfile.TemporaryDirectory() as name,
    ):
        folder = Path(name)
        with started(our_command(url, folder / "ours"), " in flight") as our_tool:
            our_tool.send_signal(signal.SIGSTOP)  # the peer takes far longer to start
            with started(peer_command(url, folder / "peer.json"), "Starting main benchmark run"):
                our_tool.send_signal(signal.SIGCONT)
        ours = json.loads((folder / "ours" / "performance.json").read_text())
        theirs = json.loads((folder / "peer.json").read_text())
    assert ours["num_queries"] == theirs["completed"] == QUERIES
    rows = []
    for metric in ("ttft", "tpot"):
        our_ms, peer_ms = ours[f"{metric}_mean_ms"], theirs[f"mean_{metric}_ms"]
        measure = f"Mean {metric.upper()} of one vLLM server, as `bench` reports it"
        cells = (f"{our_ms:.1f} ms", f"{peer_ms:.1f} ms (`vllm bench serve`)", "")
        rows.append(Row(measure, *cells, f"{our_ms / peer_ms:.2f}x", "0.9x to 1.1x", "measured"))
    record("bench_peer", rows)


if __name__ == "__main__":
    main()
