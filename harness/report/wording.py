"""Numbers and names as the page spells them."""

import math
from pathlib import PurePath

from harness.results import LoadPoint, Sizing

MISSING = "\u2013"
MINUS = "\u2212"


def number(value: float | None) -> str:
    """Whole from 100 up, and three significant digits below."""
    if value is None or not math.isfinite(value):
        return MISSING
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 1e-3 else f"{value:.6f}".rstrip("0").rstrip(".")


def money(amount: float | None) -> str:
    """In whatever currency the price was given."""
    return f"{amount:.2f}" if amount is not None and 1 <= amount < 99.95 else number(amount)


def duration(time_ms: float | None) -> str:
    if time_ms is None or not math.isfinite(time_ms):
        return MISSING
    return f"{number(time_ms / 1000)}\u00a0s" if time_ms >= 10_000 else f"{number(time_ms)}\u00a0ms"


def change(value: float, reference: float) -> str:
    """How far `value` is above or below `reference`."""
    if not reference > 0 or not math.isfinite(value / reference):
        return MISSING
    percent = 100 * (value / reference - 1)
    if abs(percent) < 0.05:
        return "0%"
    digits = 1 if abs(percent) < 9.95 else 0
    return f"{'+' if percent > 0 else MINUS}{abs(percent):,.{digits}f}%"


def load(point: LoadPoint) -> str:
    if point.sessions:
        return f"with {counted(point.sessions, 'session')}"
    if point.concurrency:
        return f"with {point.concurrency:,} in flight"
    return f"at {number(point.qps)} queries/s"


def demand(sizing: Sizing) -> str:
    return counted(sizing.sessions, "session") if sizing.sessions else f"{sizing.qps:g} queries/s"


def rate_range(point: LoadPoint | None) -> str:
    """Of a prediction's tokens/s; empty if it has none."""
    if point is None or point.tokens_per_s_low is None or point.tokens_per_s_high is None:
        return ""
    return f"{number(point.tokens_per_s_low)} to {number(point.tokens_per_s_high)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def without_folders(name: str) -> str:
    """A page is sent to others, who have no use for this machine's paths."""
    if not name.startswith(("/", "~/", "./", "../")):
        return name
    path = PurePath(name)
    return (path.parent.name if path.name == "config.json" else path.name) or name
