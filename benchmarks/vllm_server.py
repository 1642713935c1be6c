"""Running `vllm serve`."""

from benchmarks import vllm_peer
from benchmarks.peer_processes import Peer, Setting, arguments


def peer(model: str, stream_interval: int) -> Peer:
    vllm_peer.python()

    def command(setting: Setting) -> list[str]:
        options = {
            "--served-model-name": model,
            "--dtype": vllm_peer.DTYPE,
            "--kv-cache-memory-bytes": 2**28 * setting.num_threads,
            # A change to any of these three compiles the model again.
            "--max-model-len": 1280,
            "--max-num-seqs": 64,
            "--max-num-batched-tokens": 2048,
            "--max-num-scheduled-tokens": setting.step_tokens,
            "--stream-interval": stream_interval,
        }
        folder = vllm_peer.model(model, setting.chosen["weights"])
        words = ["vllm.entrypoints.cli.main", "serve", folder, "--no-enable-prefix-caching"]
        words += ["--disable-log-stats", "--disable-uvicorn-access-log", *arguments(options)]
        return vllm_peer.command(setting.num_threads, *words)

    return Peer("vLLM", {"weights": vllm_peer.KINDS}, command)
