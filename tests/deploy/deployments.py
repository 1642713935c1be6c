"""Deployments written out by hand, for tests that need no planner."""

from msgspec.structs import replace

from splitserve.config.deployment import Deployment, EngineSettings, WorkerGroup
from splitserve.config.layout import Role, parse_layout
from splitserve.policy.step_costs import StepCosts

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


def planned(deployment):
    """As if the planner had priced it."""
    costs = StepCosts(
        token_counts=(1, 4096),
        dense_ms=(10.0, 100.0),
        pair_ms=0.0,
        context_token_ms=0.0,
        request_ms=0.0,
        transfer_base_ms=1.0,
        transfer_token_ms=0.0,
    )
    return replace(deployment, groups=tuple(replace(g, costs=costs) for g in deployment.groups))
