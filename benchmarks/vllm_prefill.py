"""Timing vLLM's prefill on one thread, in a process that sleeps between measurements."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import vllm_peer
from benchmarks.engine_steps import Case


@contextmanager
def prefill_timer(model: str, kind: str) -> Iterator[Callable[[Case], float]]:
    """Yields a function from a prefill to tokens/s. Its first call waits for the start."""
    script = Path(__file__).with_name("vllm_prefill_child.py")
    command = vllm_peer.command(1, str(script), vllm_peer.model(model, kind), vllm_peer.DTYPE)
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as child:

        def tokens_per_s(case: Case) -> float:
            assert child.stdin and child.stdout
            child.stdin.write(f"{case.size}\n")
            for line in child.stdout:  # vLLM logs there too
                if line.startswith("seconds "):
                    return case.size / float(line.split()[1])
            raise SystemExit("vLLM did not start")

        try:
            yield tokens_per_s
        finally:
            child.kill()
