"""LoadGen's `user.conf`: what a run changes in, or adds to, MLPerf's own settings."""

import re
from pathlib import Path

import msgspec

from harness.mlperf.rules import OFFICIAL_DURATION_S, RunRules, min_queries
from harness.models import bounds_of
from harness.text_file import read_text
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

_LOADGEN_NAMES = {"llama2-70b": "llama2-70b", "llama3.1-8b": "llama3_1-8b"}
_SETTING = re.compile(r"([^.\s]+)\.([^.\s]+)\.(\w+)\s*=\s*([-+]?\d++\.?\d*+(?:e[-+]?\d+)?)")
# LoadGen's key: ours, and what its value is divided by.
_SPEC_KEYS = {
    "min_duration": ("min_duration_s", 1000),
    "min_query_count": ("min_queries", 1),
    "ttft_latency": ("ttft_ms", 1),
    "tpot_latency": ("tpot_ms", 1),
    "target_latency_percentile": ("percentile", 1),
}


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


def read_user_conf(path: Path, model: str, scenario: str) -> dict[str, float]:
    """The settings for a model and scenario. As in LoadGen, a name overrides a `*`."""
    found: dict[tuple[str, str], dict[str, float]] = {}
    for number, line in enumerate(read_text(path, 2**20).lower().splitlines(), start=1):
        if text := line.partition("#")[0].strip():
            if not (setting := _SETTING.fullmatch(text)):
                raise BadInput(f"{path}, line {number}: write it as model.scenario.key = number")
            found.setdefault((setting[1], setting[2]), {})[setting[3]] = float(setting[4])
    settings: dict[str, float] = {}
    for scope in (("*", "*"), (model, "*"), ("*", scenario.lower()), (model, scenario.lower())):
        settings |= found.get(scope, {})
    return settings


def with_user_conf(spec: Spec, path: Path) -> tuple[Spec, float | None]:
    """The spec, with the file's values for the keys that it leaves open; and the file's rate."""
    model, scenario = loadgen_model(spec), loadgen_scenario(spec)
    settings = read_user_conf(path, model, scenario)
    if not settings:
        raise BadInput(f"{path} has nothing for {model}.{scenario}: check --model and --scenario")
    keys = msgspec.to_builtins(spec)
    for name, (key, divisor) in _SPEC_KEYS.items():
        if settings.get(name) and getattr(spec, key) == getattr(Spec(), key):
            keys[key] = settings[name] / divisor
    qps = settings.get("target_qps")
    if qps is not None and not 1e-6 <= qps <= 1e9:
        raise BadInput(f"{path}: target_qps {qps:g} is not a rate")
    try:
        return msgspec.convert(keys, Spec, strict=False), qps
    except msgspec.ValidationError as error:
        raise BadInput(f"{path}: {error}") from error
