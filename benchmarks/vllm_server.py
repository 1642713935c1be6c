"""Running `vllm serve` on two cores."""

from contextlib import AbstractContextManager
from typing import NamedTuple

from benchmarks import vllm_peer
from benchmarks.peer_processes import arguments, servers, shape_in_words
from splitserve.config.spec import DEFAULT_MODEL


class Tuning(NamedTuple):
    kind: str
    num_processes: int
    max_num_tokens: int
    stream_interval: int
    block_size: int = 128

    def __str__(self) -> str:
        steps = f"steps of {self.max_num_tokens}, chunks of {self.stream_interval}"
        return f"{self.kind}, compiled, {steps}, {shape_in_words(self.num_processes)}"


def serving(tuning: Tuning) -> AbstractContextManager[str]:
    """Yields the URL."""
    options = {
        "--served-model-name": DEFAULT_MODEL,
        "--dtype": "bfloat16",
        "--max-model-len": 1280,
        "--max-num-seqs": 64,
        "--max-num-batched-tokens": tuning.max_num_tokens,
        "--stream-interval": tuning.stream_interval,
        "--block-size": tuning.block_size,
    }
    words = ["-m", "vllm.entrypoints.cli.main", "serve", vllm_peer.model(tuning.kind)]
    words += ["--no-enable-prefix-caching", "--disable-log-stats", "--disable-uvicorn-access-log"]
    command = vllm_peer.command(2 // tuning.num_processes, *words, *arguments(options))
    return servers(command, tuning.num_processes)
