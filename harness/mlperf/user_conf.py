"""LoadGen's `user.conf`: what a run changes in, or adds to, MLPerf's own settings."""

from harness.mlperf.rules import OFFICIAL_DURATION_S, RunRules, min_queries
from harness.models import bounds_of
from splitserve.spec import Spec

_LOADGEN_NAMES = {"llama2-70b": "llama2-70b", "llama3.1-8b": "llama3_1-8b"}


def loadgen_model(spec: Spec) -> str:
    """The name to pass to `FromConfig`. Under any other, LoadGen ignores the model's settings."""
    name = _LOADGEN_NAMES.get(spec.model, "custom")
    return f"{name}-interactive" if spec.scenario == "interactive" else name


def loadgen_scenario(spec: Spec) -> str:
    """To LoadGen, Interactive is Server with other bounds."""
    return "Offline" if spec.scenario == "offline" else "Server"


def user_conf(spec: Spec, qps: float, rules: RunRules | None = None) -> str:
    """The file's text. Without `rules`, the run has MLPerf's length unless the spec gives one."""
    duration_s = rules.min_duration_s if rules else spec.min_duration_s or OFFICIAL_DURATION_S
    settings: dict[str, float] = {
        "target_qps": qps,
        "min_duration": round(duration_s * 1000),
        "use_token_latencies": 1,
    }
    if count := (rules.min_queries if rules else spec.min_queries):
        settings["min_query_count"] = count
    if spec.scenario != "offline":
        bounds = bounds_of(spec)
        settings.setdefault("min_query_count", min_queries(0, bounds.percentile))
        settings["target_latency_percentile"] = bounds.percentile
        # The file holds whole milliseconds.
        settings["ttft_latency"] = max(1, int(bounds.ttft_ms))
        settings["tpot_latency"] = max(1, int(bounds.tpot_ms))
    prefix = f"{loadgen_model(spec)}.{loadgen_scenario(spec)}"
    return "".join(f"{prefix}.{key} = {value}\n" for key, value in settings.items())
