"""What a simulation costs, in simulated queries.

A search that counts this, and not seconds, gives the same answer on any machine.
"""

from harness.mlperf import rules
from harness.plan.costs.steady import steady_state
from harness.plan.search.runs import Groups, Run, Runs

_STEP_WORK = 0.4
_CACHE_WORK = 6.0  # of a query that may share its prefix
_MOST_QUERY_WORK = 120.0  # the simulator skips the steps in which nothing happens


def work_of(run: Run) -> float:
    count = len(run.queries.arrivals_ms)
    steps_a_query = float(run.outcome.workers["num_steps"].sum()) / count
    return _work(count, steps_a_query, caches=run.outcome.cached_lens is not None)


def short_run_work(runs: Runs, groups: Groups, qps: float) -> float:
    """Before it is run. A request shares each of its steps with the rest of a batch."""
    demanded = rules.run_rules(runs.spec, runs.workload)
    count = runs.short_length(groups, qps)
    if not demanded.whole_passes and runs.workload.arrivals_s is None:
        count = min(count, max(demanded.min_queries, int(qps * demanded.min_duration_s)))
    batch = steady_state(groups[-1], runs.reuse.shape(groups), runs.most_step_ms).batch
    caches = runs.workload.prefixes is not None and groups[0].engine.prefix_caching
    return _work(count, runs.shape.decodes / max(batch, 1), caches=caches)


def _work(num_queries: int, steps_a_query: float, *, caches: bool) -> float:
    return num_queries * min(
        1 + _CACHE_WORK * caches + _STEP_WORK * steps_a_query, _MOST_QUERY_WORK
    )
