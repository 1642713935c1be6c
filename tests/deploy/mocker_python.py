"""Stands in for the Python that has TensorRT-LLM.

It reads its command with `dynamo.trtllm`'s own parser, then runs NVIDIA's `dynamo.mocker` with
what that says. The engine key `fail_with` makes it fail as a worker that cannot load would.
"""

import os
import sys
from pathlib import Path

import yaml

from tests.deploy.nvidia import parse_with_dynamo


def main():
    config = parse_with_dynamo(sys.argv[1:])
    engine = yaml.safe_load(Path(config.extra_engine_args).read_text())
    print(f"{config.served_model_name} on GPUs {os.environ['CUDA_VISIBLE_DEVICES']}", flush=True)
    if "fail_with" in engine:
        raise RuntimeError(engine["fail_with"])
    options = {
        "model-path": config.model,
        "model-name": config.served_model_name,
        "endpoint": f"dyn://{config.namespace}.{config.component}.{config.endpoint}",
        "disaggregation-mode": config.disaggregation_mode.name.lower().replace("regated", ""),
        "discovery-backend": config.discovery_backend,
        "request-plane": config.request_plane,
        "block-size": config.kv_block_size,
        "max-num-seqs": engine["max_batch_size"],
        "max-num-batched-tokens": engine["max_num_tokens"],
        "kv-bytes-per-token": 1024,
    }
    from dynamo.mocker.main import main as run_mocker

    sys.argv[1:] = [f"--{name}={value}" for name, value in options.items()]
    run_mocker()


if __name__ == "__main__":
    main()
