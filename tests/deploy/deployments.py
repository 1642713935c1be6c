"""Deployments written out by hand, for tests that need no planner."""

from splitserve.config.deployment import Deployment, EngineSettings, WorkerGroup
from splitserve.config.layout import Role, parse_layout

AWKWARD = """it's a "model" $HOME $(id) `id` \\ #: é"""


def deployment_of(layout, *, engine=None, **changes):
    def group(pool):
        prefills = pool.role is Role.PREFILL
        settings = {
            "max_batch_size": 64 if prefills else 768,
            "max_num_tokens": 4096 if prefills else 1280,
            "max_seq_len": 2048,
            "block_size": 32,
            "num_blocks": 9000,
            "kv_fraction": 0.93,
            "stream_interval": 50,
        }
        return WorkerGroup(pool=pool, engine=EngineSettings(**settings | (engine or {})))

    fields = {
        "backend": "trtllm",
        "model": "llama2-70b",
        "checkpoint": "owner/llama-nvfp4",
        "weights": "nvfp4",
        "device": "rtx-pro-6000",
        "num_devices": 8,
        "groups": tuple(map(group, parse_layout(layout).pools)),
    }
    return Deployment(**fields | changes)
