"""What a reader should know about a run besides its verdict. Pure."""

from harness.mlperf.endpoint import Endpoint
from harness.mlperf.job import ClientStats
from harness.mlperf.logs import Summary
from harness.mlperf.requests import NUM_TAG_TOKENS
from harness.workload.shared_prompts import NUM_COPY_TOKENS
from harness.workload.workload import Workload
from splitserve.config.deployment import Bounds

REPLAYED = (
    "Unofficial: LoadGen's arrivals are always Poisson, so the trace was replayed without it, "
    "and judged by its rules."
)
_UNCOUNTED_PROMPTS = (
    "The server reports no `prompt_tokens`, so a prompt that it cut short would go unnoticed."
)

_SATURATED_CPU_SHARE = 0.85
_SATURATED_LAG_SHARE = 0.1  # of the TTFT bound
_SMALLEST_LAG_MS = 20.0
_KEPT_UP_SHARE = 0.75
_LONG_TAIL_MS, _LONG_TAIL_SHARE = 20.0, 0.01  # the share is of the whole answer's time


def on_prompts(endpoint: Endpoint, workload: Workload) -> list[str]:
    """What may make prompts cheaper than they look: a cut, or a cache of what is not shared."""
    notes = [] if endpoint.prompt_count else [_UNCOUNTED_PROMPTS]
    if workload.prompts is not None:
        notes.append(_on_repeats(endpoint))
    if workload.repeats_answers and not (endpoint.takes_ids and endpoint.gives_ids):
        notes.append(
            "This route does not take and give token ids, so a later turn cannot repeat the "
            "server's own answer: it can find only the earlier prompt in a prefix cache."
        )
    return notes


def on_copies(workload: Workload) -> list[str]:
    if workload.prompts is None:
        return []
    return [
        f"In each copy of a session, the {NUM_COPY_TOKENS} tokens after the part that all sessions "
        "share are replaced by random ones, which may change the answers."
    ]


def _on_repeats(endpoint: Endpoint) -> str:
    if endpoint.keeps_runs_apart == "tag":
        return (
            "The server has a prefix cache that `cache_salt` does not divide, so each pass over "
            f"the prompts begins with {NUM_TAG_TOKENS} random tokens of its own, which may change "
            "the answers."
        )
    if endpoint.caches_prefixes:
        return (
            "The server has a prefix cache, so each pass over the prompts has its own `cache_salt`."
        )
    unless = ", unless it heeds the `cache_salt` of each pass" if endpoint.keeps_runs_apart else ""
    return (
        "The workload's own prompts are sent again in every run, so a prefix cache would flatter "
        f"these figures{unless}. A probe found none; made-up ones, as of --workload 200:50, "
        "never repeat."
    )


def on_saturation(stats: ClientStats, bounds: Bounds | None) -> list[str]:
    lag_ms = max(_SMALLEST_LAG_MS, _SATURATED_LAG_SHARE * bounds.ttft_ms) if bounds else None
    if stats.cpu_share < _SATURATED_CPU_SHARE and (lag_ms is None or stats.lag_p99_ms < lag_ms):
        return []
    return [
        f"The load generator was saturated: it used {stats.cpu_share:.0%} of a core and ran "
        f"{stats.lag_p99_ms:.0f} ms behind at p99, so the server may be faster than measured. "
        "Give it a free core, or stream more tokens a chunk."
    ]


def on_backlog(summary: Summary | None) -> list[str]:
    if not (summary and summary.valid and summary.scheduled_qps):
        return []
    if summary.completed_qps >= _KEPT_UP_SHARE * summary.scheduled_qps:
        return []
    return [
        f"Queries came at {summary.scheduled_qps:.3g} a second and were answered at "
        f"{summary.completed_qps:.3g}: the run is too short to show that the rate can be kept up. "
        "Raise --min-duration-s."
    ]


def on_eviction(lost_share: float) -> str:
    return (
        f"eviction: {lost_share:.1%} of the turns found less than half of their session's context "
        "in the cache"
    )


def on_late_ends(stats: ClientStats) -> list[str]:
    """LoadGen needs an answer's length, so it hears of the end only when the usage has come."""
    if stats.latency is None:
        return []
    if stats.mean_tail_ms < max(_LONG_TAIL_MS, _LONG_TAIL_SHARE * stats.latency.mean_ms):
        return []
    return [
        f"Streams ended {stats.mean_tail_ms:,.0f} ms after their last token. LoadGen's log counts "
        "that time; these figures do not, and were judged by its rules."
    ]


def on_corrections(stats: ClientStats) -> list[str]:
    return [stats.corrections] if stats.corrections and not stats.failure else []


def on_answers(stats: ClientStats, *, expects_hits: bool) -> list[str]:
    counted = {
        "had fewer than two tokens: they have no TPOT, and LoadGen logs an error for each and "
        "leaves it out of tokens/s.": stats.num_one_token,
        "did not have the length asked for: does the endpoint honour ignore_eos?": (
            stats.num_wrong_length
        ),
        "used a cached prompt, which MLPerf forbids.": 0 if expects_hits else stats.num_cached,
        "came with neither token ids nor usage, so a chunk was counted as one token.": (
            stats.num_uncounted
        ),
    }
    return [
        f"{count:,} of {stats.num_done:,} answers {what}"
        for what, count in counted.items()
        if count
    ]
