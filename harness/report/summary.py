"""What the page says before any chart: the question that was asked, and the headline figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from harness.models import PRESETS
from harness.report.entries import Entry
from harness.report.wording import (
    change,
    counted,
    duration,
    load,
    number,
    rate_range,
    without_folders,
)
from harness.results import Results
from splitserve.config.deployment import Bounds
from splitserve.config.spec import Spec

# Addresses may hold passwords, and none of these changes a result.
_PRIVATE_KEYS = {"host", "port", "no_auth", "etcd", "nats", "advertise", "namespace"}
_PATH_KEYS = {"model", "checkpoint", "workload", "calibration", "worker_python"}


@dataclass(frozen=True)
class Tile:
    value: str
    caption: str


def title_of(results: Results, entries: Sequence[Entry]) -> str:
    spec = results.spec
    count = spec.devices or max((each.layout.num_devices for each in entries), default=1)
    counts = (spec.gpus or {spec.device: count}).items()
    gpus = " and ".join(f"{n} \u00d7 {kind.upper().replace('-', ' ')}" for kind, n in counts)
    machine = counted(count, "CPU core") if spec.device == "cpu" else gpus
    copies = f"{spec.replicas:,} replicas of " * (spec.replicas > 1)
    return f"{without_folders(spec.model)} on {copies}{machine}"


def conditions_of(spec: Spec, bounds: Bounds, *, has_sessions: bool) -> list[str]:
    preset = PRESETS.get(spec.model)
    workload = spec.workload or (preset.workload if preset else "sample")
    arrivals = "Closed loop" if spec.concurrency else f"{spec.scenario.capitalize()} scenario"
    conditions = [
        "Sessions that wait for answers" if has_sessions else arrivals,
        f"workload {without_folders(workload)}",
    ]
    if spec.scenario == "offline":
        return [*conditions, "no latency bounds"]
    return [
        *conditions,
        f"p{bounds.percentile:g} TTFT \u2264 {duration(bounds.ttft_ms)}",
        f"p{bounds.percentile:g} TPOT \u2264 {duration(bounds.tpot_ms)}",
    ]


def tiles_of(results: Results, entries: Sequence[Entry]) -> list[Tile]:
    best = next((each for each in entries if each.is_best), None)
    if best is None:
        return []
    result = best.result
    spread = f"; range {text}" if (text := rate_range(result)) else ""
    tiles = [Tile(number(result.tokens_per_s), f"tokens/s of {best.name} {load(result)}{spread}")]
    if result.sessions:
        caption = f"sessions at once, which send {number(result.qps)} queries/s"
        if result.sessions_low and result.sessions_high:
            caption += f"; range {result.sessions_low:,} to {result.sessions_high:,}"
        tiles.insert(0, Tile(f"{result.sessions:,}", caption))
    if result.concurrency:
        tiles.append(Tile(number(result.tokens_per_s_per_user), "tokens/s for the median user"))
    if confirmed := result.confirmed:
        caption = "as deployed, with admission on"
        if confirmed.valid:
            tiles.append(Tile(number(confirmed.tokens_per_s), f"tokens/s confirmed {caption}"))
        else:
            tiles.append(Tile("Not confirmed", caption))
    if result.cache_hit_rate:
        caption = "of prompt tokens found in a cache"
        if result.host_hit_rate is not None:
            caption += f", with {result.host_hit_rate:.0%} from host memory"
        tiles.append(Tile(f"{result.cache_hit_rate:.0%}", caption))
    if (other := results.without_cache) and other.best and other.changes_best:
        caption = f"would be best without the cache, with {number(other.tokens_per_s)} tokens/s"
        tiles.append(Tile(other.best, caption))
    if results.published:
        published = results.published.tokens_per_s
        caption = f"against the published {number(published)} tokens/s"
        tiles.append(Tile(change(result.tokens_per_s, published), caption))
    return tiles


def given_keys(spec: Spec) -> dict[str, str]:
    """The keys that differ from their defaults."""
    defaults = msgspec.to_builtins(Spec())
    given: dict[str, str] = {}
    for key, value in msgspec.to_builtins(spec).items():
        if value == defaults[key] or key in _PRIVATE_KEYS:
            continue
        if isinstance(value, dict):
            given |= _flattened(key, value)
        else:
            given[key] = _text(without_folders(value) if key in _PATH_KEYS else value)
    return given


def _flattened(prefix: str, table: dict[str, object]) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flattened(f"{prefix}.{key}", value)
        elif value is not None:
            flat[f"{prefix}.{key}"] = _text(value)
    return flat


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value))
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value).lower() if isinstance(value, bool) else str(value)
