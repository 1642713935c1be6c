"""LoadGen's arithmetic: percentiles, early stopping, how long a run is and when queries arrive."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from numpy.typing import NDArray

from harness.models import PRESETS, with_prefix_caching
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

if TYPE_CHECKING:
    from harness.workload.workload import Workload

OFFICIAL_DURATION_S = 600.0
DEFAULT_DURATION_S = 60.0  # of a run that is not one of MLPerf's benchmarks
OFFLINE_SLACK = 1.1  # LoadGen issues this much more than the expected rate would finish
SCHEDULE_SEED = 16159082839903944936  # from mlperf.conf in LoadGen 6.0.17
MAX_QUERIES = 10_000_000
MAX_STREAMS = 16384  # each takes a local port
_RISK = 0.01
_FEWEST_OFFLINE_SAMPLES = 32
_QUERIES_A_CLIENT, _FEWEST_CLOSED_LOOP_QUERIES = 10, 20


class RunRules(msgspec.Struct, frozen=True, kw_only=True):
    """When a run may end."""

    min_duration_s: float
    min_queries: int
    whole_passes: bool  # rounded up to whole passes of the data, as MLPerf's own runs are

    def offline_length(self, workload: Workload, expected_qps: float) -> int:
        return self.at_least(int(OFFLINE_SLACK * expected_qps * self.min_duration_s), workload)

    def server_length(self, workload: Workload, qps: float, seed: int) -> int:
        expected = qps * self.min_duration_s
        if workload.arrivals_s is not None or expected > MAX_QUERIES:
            return self.at_least(math.ceil(expected) + 1, workload)
        # Up to the first query that is scheduled after the minimum duration.
        arrivals_s = poisson_arrivals_s(seed, qps, int(expected + 8 * expected**0.5) + 32)
        return self.at_least(int(np.searchsorted(arrivals_s, self.min_duration_s)) + 1, workload)

    def at_least(self, count: int, workload: Workload) -> int:
        count = max(count, self.min_queries)
        return math.ceil(count / len(workload)) * len(workload) if self.whole_passes else count


def passes_early_stopping(num_late: int, num_queries: int, percentile: float) -> bool:
    """Whether so few late queries show, with 99% confidence, that the percentile is in bounds."""
    from scipy.special import betainc

    if num_late >= num_queries:
        return False
    # The binomial probability of at most `num_late` late queries, were the bound only just met.
    return bool(betainc(num_queries - num_late, num_late + 1, percentile / 100) < _RISK)


@cache
def min_queries(num_late: int, percentile: float) -> int:
    """The shortest run in which `num_late` late queries still pass."""
    if not num_late:  # without scipy, which a server would load for this alone
        return int(math.log(_RISK) / math.log(percentile / 100)) + 1
    enough = math.ceil(8 * (num_late + 1) / (1 - percentile / 100))
    return bisect_left(
        range(enough), True, key=lambda n: passes_early_stopping(num_late, n, percentile)
    )


@cache
def max_late(num_queries: int, percentile: float) -> int | None:
    """The most late queries that a run may have; None if it is too short to pass with none."""
    failing = bisect_left(
        range(num_queries),
        True,
        key=lambda late: not passes_early_stopping(late, num_queries, percentile),
    )
    return failing - 1 if failing else None


def percentile_of(values: Sequence[float] | NDArray[np.float64], percentile: float) -> float:
    """LoadGen's percentile, which does not interpolate."""
    rank = int(len(values) * (percentile / 100))
    return float(np.partition(np.asarray(values), rank)[rank])


def check_closed_loop(spec: Spec) -> None:
    flag, count = "--sessions" if spec.sessions else "--concurrency", num_clients(spec)
    if spec.concurrency and spec.sessions:
        raise BadInput("--concurrency and --sessions are different loads: leave one out")
    if count and spec.scenario == "offline":
        raise BadInput(
            f"{flag} is a closed loop, and Offline sends every query at once: leave one out"
        )
    if count > MAX_STREAMS:
        raise BadInput(f"{flag} {count} is over the limit of {MAX_STREAMS:,}")


def check_sessions(spec: Spec, workload: Workload) -> None:
    if spec.sessions and workload.sessions is None:
        raise BadInput(
            f"--sessions needs turns that wait for answers, and {workload.name} has none: give a "
            "log with sessions and times, or --workload chat:pause=2-30"
        )


def num_clients(spec: Spec) -> int:
    """Those of a closed loop, which may be sessions; 0 if arrivals do not wait for answers."""
    return spec.concurrency or spec.sessions or 0


def runs_sessions(spec: Spec, workload: Workload) -> bool:
    """Whether the load is a number of sessions, given or to be found."""
    return workload.sessions is not None and not spec.concurrency and spec.scenario != "offline"


def ignores_bounds(spec: Spec) -> bool:
    """In a closed loop, bounds that nobody asked for rule nothing out."""
    return bool(spec.concurrency) and not spec.has_bounds


def closed_loop_queries(spec: Spec) -> int:
    """The fewest queries of a closed loop. Its clients go on until `min_duration_s` too."""
    return queries_of_clients(num_clients(spec), spec.min_queries)


def queries_of_clients(concurrency: int, min_queries: int | None) -> int:
    usual = max(_QUERIES_A_CLIENT * concurrency, _FEWEST_CLOSED_LOOP_QUERIES)
    return max(min_queries or usual, concurrency)


def for_mlperf_run(spec: Spec, workload: Workload) -> Spec:
    """MLPerf forbids reuse between queries. A workload that states its sharing is not MLPerf's."""
    return with_prefix_caching(spec, default=workload.states_sharing)


def is_replayed(spec: Spec, workload: Workload) -> bool:
    """LoadGen's arrivals are always Poisson, so a trace is issued without it."""
    return workload.arrivals_s is not None and spec.scenario != "offline" and not num_clients(spec)


def run_rules(spec: Spec, workload: Workload) -> RunRules:
    """MLPerf's rules for a preset on its own data, unless the spec asks for a shorter run."""
    preset = PRESETS.get(spec.model)
    is_benchmark = preset is not None and (workload.official or workload.name == preset.workload)
    if spec.min_duration_s is not None:
        duration_s = spec.min_duration_s
    elif spec.min_queries is not None:
        duration_s = 0.0
    else:
        duration_s = OFFICIAL_DURATION_S if is_benchmark else DEFAULT_DURATION_S
    whole_passes = is_benchmark and duration_s >= OFFICIAL_DURATION_S
    if spec.scenario == "offline":
        usual = len(workload.prompt_lens) if whole_passes else _FEWEST_OFFLINE_SAMPLES
    else:
        usual = min_queries(0, spec.percentile)
    return RunRules(
        min_duration_s=duration_s, min_queries=spec.min_queries or usual, whole_passes=whole_passes
    )


def run_length(spec: Spec, workload: Workload, qps: float) -> int:
    """How many queries a run at this rate has. In Offline, `qps` is the rate expected."""
    rules = run_rules(spec, workload)
    if spec.scenario == "offline":
        return rules.offline_length(workload, qps)
    return rules.server_length(workload, qps, spec.seed)


def poisson_arrivals_s(seed: int, qps: float, count: int) -> NDArray[np.float64]:
    """The very times at which LoadGen schedules the first `count` queries, for a spec's seed."""
    # RandomState seeds its Mersenne Twister as C++ does, and libstdc++ makes a double of two words.
    generator = np.random.RandomState((SCHEDULE_SEED + seed) % 2**32)
    words = generator.randint(0, 2**32, size=(count, 2), dtype=np.uint32)
    gaps_s = -np.log1p(-(words[:, 0] + words[:, 1] * 2.0**32) / 2.0**64) / qps
    return np.concatenate(([0.0], np.cumsum(np.floor(gaps_s * 1e9)) / 1e9))[:count]
