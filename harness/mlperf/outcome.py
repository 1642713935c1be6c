"""Whether a run is valid, and the reason in words. Pure."""

from typing import Literal

from harness.mlperf import rules
from harness.mlperf.job import ClientStats, LatencyStats
from harness.mlperf.logs import Summary
from harness.models import bounds_of
from splitserve.config.deployment import Bounds
from splitserve.config.spec import Spec

Outcome = Literal[
    "valid", "too slow", "overloaded", "too few queries", "too short", "failed", "refused"
]


def outcome_of(
    spec: Spec,
    stats: ClientStats,
    summary: Summary | None,
    ttft: LatencyStats | None,
    tpot: LatencyStats | None,
) -> tuple[Outcome, str]:
    if stats.ending == "failed" or stats.ending == "refused":
        return stats.ending, stats.failure
    # Offline may wait for a busy server, since it has no bounds to keep.
    if stats.num_refused and not (summary and spec.scenario == "offline"):
        refused = f"{stats.num_refused:,} of {stats.num_issued:,} queries were refused"
        return "overloaded", f"{refused}, the first with {stats.first_refusal}"
    if rules.num_clients(spec):
        return _closed_loop_outcome(bounds_of(spec), ttft, tpot)
    if summary and summary.num_errors > stats.num_one_token:
        return "failed", f"LoadGen logged {summary.num_errors} errors: see its detail log"
    if summary and stats.num_one_token == stats.num_done:
        return "refused", "no answer had two tokens, and LoadGen counts no shorter one"
    if summary and spec.scenario == "offline":
        if summary.valid:
            return "valid", f"{stats.num_done:,} samples in {stats.elapsed_s:.0f} s"
        took = f"it took {stats.elapsed_s:.1f} s of the {summary.min_duration_s:g} s required"
        return "too short", f"{took}: expect more than {summary.completed_qps:.3g} queries/s"
    bounds, count = bounds_of(spec), stats.num_issued
    latencies = [("TTFT", ttft, bounds.ttft_ms), ("TPOT", tpot, bounds.tpot_ms)]
    num_late, name, bound_ms, at_percentile_ms = max(
        ((each.num_late, name, ms, each.at_percentile_ms) for name, each, ms in latencies if each),
        key=lambda late: (late[0], late[3] / late[2]),
    )
    late = f"{name}: {num_late:,} of {count:,} queries over {bound_ms:g} ms"
    if stats.ending == "hopeless":
        return "too slow", f"{late}, so the run was stopped early"
    allowed = rules.max_late(count, bounds.percentile)
    if allowed is not None and num_late <= allowed and (summary is None or summary.valid):
        return "valid", f"{name} p{bounds.percentile:g} {at_percentile_ms:,.0f} of {bound_ms:g} ms"
    if allowed is None and at_percentile_ms <= bound_ms:
        needed = rules.min_queries(0, bounds.percentile)
        return "too few queries", (
            f"too few queries: {count}, and VALID at p{bounds.percentile:g} needs {needed}; "
            "raise --min-queries, or lower --percentile"
        )
    reason = f"{late}, where {allowed or 0} may be"
    if summary and allowed is not None and num_late <= allowed:  # its clock differs a little
        reason += f", but LoadGen's own times fail its {' and '.join(summary.unmet)}"
    return "too slow", reason


def _closed_loop_outcome(
    bounds: Bounds, ttft: LatencyStats | None, tpot: LatencyStats | None
) -> tuple[Outcome, str]:
    """A closed loop is too short for LoadGen's early stopping, so its percentiles decide."""
    latencies = [("TTFT", ttft, bounds.ttft_ms), ("TPOT", tpot, bounds.tpot_ms)]
    name, at_percentile_ms, bound_ms = max(
        ((name, each.at_percentile_ms, ms) for name, each, ms in latencies if each),
        key=lambda each: each[1] / each[2],
    )
    reason = f"{name} p{bounds.percentile:g} {at_percentile_ms:,.0f} of {bound_ms:g} ms"
    return "valid" if at_percentile_ms <= bound_ms else "too slow", reason
