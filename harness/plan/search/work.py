"""What a simulation costs, in simulated queries. A search that counts this, and not seconds, gives
the same answer on any machine."""

from harness.plan.costs.steady import steady_state
from harness.plan.search.runs import Groups, Run, Runs

_STEP_WORK = 0.2


def work_of(run: Run) -> float:
    return len(run.queries.arrivals_ms) + _STEP_WORK * float(run.outcome.workers["num_steps"].sum())


def short_run_work(runs: Runs, groups: Groups, qps: float) -> float:
    """Before it is run. A request shares each of its steps with the rest of a batch."""
    batch = steady_state(groups[-1], runs.shape, runs.most_step_ms).batch
    return runs.short_length(groups, qps) * (1 + _STEP_WORK * runs.shape.decodes / max(batch, 1))
