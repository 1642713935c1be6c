"""What a simulation costs, in simulated queries.

A search that counts this, and not seconds, gives the same answer on any machine.
"""

from harness.mlperf import rules
from harness.plan.costs.steady import steady_state
from harness.plan.search.runs import Groups, Run, Runs

_STEP_WORK = 0.4
_MOST_QUERY_WORK = 120.0  # the simulator skips the steps in which nothing happens


def work_of(run: Run) -> float:
    count = len(run.queries.arrivals_ms)
    return _work(count, float(run.outcome.workers["num_steps"].sum()) / count)


def short_run_work(runs: Runs, groups: Groups, qps: float) -> float:
    """Before it is run. A request shares each of its steps with the rest of a batch."""
    demanded = rules.run_rules(runs.spec, runs.workload)
    count = runs.short_length(groups, qps)
    if not demanded.whole_passes and runs.workload.arrivals_s is None:
        count = min(count, max(demanded.min_queries, int(qps * demanded.min_duration_s)))
    batch = steady_state(groups[-1], runs.reuse.shape(groups), runs.most_step_ms).batch
    return _work(count, runs.shape.decodes / max(batch, 1))


def _work(num_queries: int, steps_a_query: float) -> float:
    return num_queries * min(1 + _STEP_WORK * steps_a_query, _MOST_QUERY_WORK)
