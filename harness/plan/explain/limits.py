"""What keeps a layout from going faster, in plain words."""

import numpy as np

from harness.plan.costs.steady import steady_state
from harness.plan.explain.eviction import eviction_words
from harness.plan.loads.load import Load
from harness.plan.loads.run import NO_PROMPTS, Bound, Run
from harness.plan.pools import generating
from harness.results import LoadPoint
from splitserve.config.layout import Role

_NOTABLE_SHARE = 0.2
_NO_ROOM = 0.05
_SLOW_STEP_SHARE = 0.7  # of the TPOT bound; shorter steps are not what breaks it


def limited_by(load: Load, run: Run, point: LoadPoint) -> str:
    """For the run at the most load."""
    if run.is_idle:
        return f"even with the machine nearly idle, {missed(load, point)}"
    evicts = eviction_words(load, run)
    if not run.valid:
        return f"{missed(load, point)}; {evicts or _cause(load, run, None)}"
    return ": ".join(filter(None, (run.broken, evicts or _cause(load, run, run.broken))))


def state_at(load: Load, run: Run, point: LoadPoint) -> str:
    """For a rate that the user chose."""
    if run.valid:
        used = max(load.shares_of_bounds(point))
        return f"within its bounds, using {used:.0%} of the tighter one"
    cause = eviction_words(load, run) or _cause(load, run, run.worse_bound)
    return f"{missed(load, point)}: {cause}"


def missed(load: Load, point: LoadPoint) -> str:
    bounds = load.bounds
    latencies = (
        ("TTFT", point.ttft_at_percentile_ms, bounds.ttft_ms),
        ("TPOT", point.tpot_at_percentile_ms, bounds.tpot_ms),
    )
    over = [
        f"p{bounds.percentile:g} {name} is {ms:,.{int(ms < 100)}f} ms against {bound_ms:,g}"
        for name, ms, bound_ms in latencies
        if ms is not None and ms > bound_ms
    ]
    if point.sessions and not over:
        return "so many turns wait so long that the router would refuse some"
    return " and ".join(over) or "too many queries are late for LoadGen's early stopping"


def _cause(load: Load, run: Run, broken: Bound | None) -> str:
    if len(run.groups) == 1:
        return _generating(load, run, broken, has_prompts=True)
    prefill, last = run.groups
    local, request = run.local_share, load.request_in(run)
    prefill_qps = prefill.pool.count * steady_state(prefill, request).qps
    busy = min(1.0, run.achieved_qps * (1 - _local_work_share(run)) / prefill_qps)
    if local >= NO_PROMPTS:
        shares = f"prefill is {busy:.0%} busy, and the other workers take {local:.0%} of prompts"
        return f"{shares}; {_generating(load, run, broken, has_prompts=True)}"
    spare = 1.0
    if load.request.decodes:
        most_qps = last.pool.count * steady_state(last, request, load.most_tpot_ms, 0.0).qps
        spare = max(0.0, 1 - run.achieved_qps / most_qps) if most_qps else 0.0
    as_split = "; it acts as a split" * (last.pool.role is Role.AGGREGATED)
    # A full decode pool breaks TTFT too, once its waiting hand-offs fill the prefill pool's KV.
    if (broken == "TTFT" and spare > _NO_ROOM) or (broken != "TPOT" and busy > 1 - spare):
        return f"prefill is {busy:.0%} busy while decode has {spare:.0%} to spare{as_split}"
    decode = _generating(load, run, "TPOT", has_prompts=False)
    return f"{decode}, while prefill idles {1 - busy:.0%}{as_split}"


def _local_work_share(run: Run) -> float:
    """Generating workers' share of prefill. With a cache they get the prompts that need least."""
    if run.outcome.cached_lens is None:
        return run.local_share
    workers = run.outcome.workers
    return float(np.average(1 - workers["only_prefills"], weights=workers["num_prefill_tokens"]))


def _generating(load: Load, run: Run, broken: Bound | None, *, has_prompts: bool) -> str:
    """The state of the pool that generates."""
    engine, workers = generating(run.groups).engine, run.outcome.workers
    pool = workers[workers["pool"] == len(run.groups) - 1]
    busy_ms, num_steps = float(pool["busy_ms"].sum()), int(pool["num_counted_steps"].sum())
    if not num_steps:
        return "the run is over before its workers fill"
    full = {
        "the KV cache": pool["kv_full_ms"].sum() / busy_ms,
        f"the batch of {engine.max_batch_size:,}": pool["batch_full_ms"].sum() / busy_ms,
    }
    if broken != "TPOT" and max(full.values()) < _NOTABLE_SHARE:
        full[f"the {engine.max_num_tokens:,}-token step"] = pool["budget_full_ms"].sum() / busy_ms
    what = max(full, key=full.__getitem__)
    if full[what] >= _NOTABLE_SHARE:
        return f"{what} is full {full[what]:.0%} of the time"
    batch, step_ms = pool["num_counted_decodes"].sum() / num_steps, busy_ms / num_steps
    steps = f"steps of {batch:,.{int(batch < 10)}f} requests" if load.request.decodes else "steps"
    steps += f" take {step_ms:,.{int(step_ms < 100)}f} ms"
    if broken == "TTFT":
        return f"prompts queue in bursts; {steps}"
    if has_prompts:
        return f"{steps}, and longer with prompts in them" if broken == "TPOT" else steps
    is_roomy = step_ms / engine.tokens_per_step < _SLOW_STEP_SHARE * load.most_tpot_ms
    if is_roomy and batch > min(engine.max_batch_size, engine.max_num_tokens) / 2:
        return f"hand-offs wait for room in the batch of {engine.max_batch_size:,}; {steps}"
    return steps
