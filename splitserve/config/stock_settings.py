"""The settings of Dynamo's stock KV router that `--stock-setting` can change."""

from typing import Annotated, Any, Literal

import msgspec

from splitserve.config.spec import Spec
from splitserve.errors import BadInput

_KV_ROUTER_MODES = ("kv", "kv-conditional", "load-aware")
_Weight = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]

# By their names in Dynamo's `KvRouterConfig`.
_KINDS: dict[str, Any] = {
    "overlap_score_credit": _Weight,
    "overlap_score_credit_decay": _Weight,
    "host_cache_hit_weight": _Share,
    "prefill_load_scale": _Weight,
    "decode_active_request_weight": _Weight,
    "router_temperature": _Weight,
    "router_track_output_blocks": bool,
    "router_assume_kv_reuse": bool,
    "router_predicted_ttl_secs": Annotated[float, msgspec.Meta(gt=0, le=1e6)],
    "router_queue_threshold": _Weight,
    "router_queue_policy": Literal["fcfs", "wspt"],
    "conditional_disagg_policy": Literal["isl_bounding", "prefill_load", "isl_or_load"],
    "conditional_disagg_eff_isl_threshold": Annotated[int, msgspec.Meta(ge=0, le=2**31)],
    "conditional_disagg_eff_isl_ratio_threshold": _Share,
    "conditional_disagg_prefill_busy_threshold": _Weight,
    "conditional_disagg_decode_busy_threshold": _Weight,
}
_NEED_EVENTS = ("overlap_score_credit", "host_cache_hit_weight", "router_predicted_ttl_secs")


def routes_hybrids(spec: Spec) -> bool:
    """Whether the router can have a generating worker compute a prompt beside prefill workers."""
    return spec.router != "dynamo" or spec.stock_mode == "kv-conditional"


def read_stock_settings(spec: Spec) -> dict[str, Any]:
    """The spec's assignments as checked values."""
    settings = dict(_read(assignment, spec) for assignment in spec.stock_settings)
    policy = settings.get("conditional_disagg_policy", "isl_bounding")
    if policy != "isl_bounding" and "conditional_disagg_prefill_busy_threshold" not in settings:
        raise BadInput(
            f"--stock-setting conditional_disagg_policy={policy} needs "
            "conditional_disagg_prefill_busy_threshold too"
        )
    return settings


def _read(assignment: str, spec: Spec) -> tuple[str, Any]:
    name, equals, text = assignment.partition("=")
    flag = f"--stock-setting {assignment}"
    if not equals or name not in _KINDS:
        raise BadInput(f"{flag}: write it as key=value, with one of the keys {', '.join(_KINDS)}")
    modes: tuple[str, ...] = _KV_ROUTER_MODES
    if name.startswith("conditional_"):
        modes = ("kv-conditional",)
    elif name.startswith(_NEED_EVENTS):
        modes = ("kv", "kv-conditional")
    if spec.router != "dynamo" or spec.stock_mode not in modes:
        raise BadInput(f"{flag} needs --router dynamo and --stock-mode {' or '.join(modes)}")
    try:
        return name, msgspec.convert(text, _KINDS[name], strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(f"{flag}: {str(error).replace('`', '').lower()}") from error
