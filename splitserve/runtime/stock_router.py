"""How Dynamo's frontend chooses: among our routers, or with `--router dynamo` among the workers."""

from typing import Any

from dynamo import _core as dynamo

from splitserve.config.deployment import Deployment
from splitserve.runtime.event_broker import start_event_broker

# What the flags of `dynamo.frontend` set (`common/configuration/groups/kv_router_args.py`).
_KV_MODES: dict[str, dict[str, Any]] = {
    "kv": {},
    "kv-conditional": {"conditional_disagg_enabled": True},
    "load-aware": {
        "overlap_score_credit": 0.0,
        "use_kv_events": False,
        "router_assume_kv_reuse": False,
    },
}


def start_frontend_routing(deployment: Deployment) -> dynamo.RouterConfig:
    """The frontend's routing. For a mode that follows KV events, this starts their broker."""
    mode = deployment.stock_mode if deployment.router == "dynamo" else "round-robin"
    if mode not in _KV_MODES:
        modes = dynamo.RouterMode
        return dynamo.RouterConfig(
            modes.LeastLoaded if mode == "least-loaded" else modes.RoundRobin
        )
    if mode != "load-aware":
        start_event_broker()
    settings = dynamo.KvRouterConfig(**_KV_MODES[mode] | deployment.stock_settings)
    return dynamo.RouterConfig(dynamo.RouterMode.KV, settings)
