"""Running `vllm serve`."""

from benchmarks import vllm_peer
from benchmarks.peer_processes import Peer, Setting, arguments
from splitserve.config.spec import DEFAULT_MODEL


def peer(stream_interval: int) -> Peer:
    vllm_peer.python()

    def command(setting: Setting) -> list[str]:
        options = {
            "--served-model-name": DEFAULT_MODEL,
            "--dtype": "bfloat16",
            # A change to any of these three compiles the model again.
            "--max-model-len": 1280,
            "--max-num-seqs": 64,
            "--max-num-batched-tokens": 2048,
            "--max-num-scheduled-tokens": setting.step_tokens,
            "--stream-interval": stream_interval,
        }
        model = vllm_peer.model(setting.chosen["weights"])
        words = ["vllm.entrypoints.cli.main", "serve", model, "--no-enable-prefix-caching"]
        words += ["--disable-log-stats", "--disable-uvicorn-access-log", *arguments(options)]
        return vllm_peer.command(setting.num_threads, *words)

    return Peer("vLLM", {"weights": vllm_peer.KINDS}, command)
