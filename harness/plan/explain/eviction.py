"""Whether the caches' size is what limits a layout, and how much host memory it is worth having."""

import math
from dataclasses import replace

from msgspec import structs

from harness.plan.loads.load import Load
from harness.plan.loads.rate import Rate
from harness.plan.loads.run import SCREENING, Run
from harness.plan.pools import Groups, costs_of, prefilling
from harness.plan.question import Question
from harness.results import LayoutResult
from splitserve.config.deployment import WorkerGroup

EVICTION = "eviction"
_AMPLE_BLOCKS = 2**30
_CLEAR_GAIN = 1.2  # in load, which a short run does not reach by chance
_NOTABLE_RECOMPUTATION = 1.1  # the tokens computed, over those that no cache could spare
_WORTHWHILE_GAIN = 1.1
_MOST_SIZES, _MOST_GB = 4, 2048


def eviction_words(load: Load, run: Run) -> str | None:
    """If caches that never evict would clearly raise a valid run's load, or make a run valid."""
    if not isinstance(load, Rate) or run.is_idle or run.outcome.cached_lens is None:
        return None
    # One more session can push all of them over the cliff, where a rate does not change the hits.
    least = load.reuse.request(run.groups, math.inf).prompt
    if not run.sessions and load.request_in(run).prompt < _NOTABLE_RECOMPUTATION * least:
        return None
    amount = load.next_amount(run.qps, _CLEAR_GAIN) if run.valid else run.qps
    ample = load.run(tuple(map(_never_evicting, run.groups)), amount, short=True, stops_early=True)
    found, possible = run.cache_hit_rate or 0, ample.cache_hit_rate or 0
    if not ample.valid and (run.valid or 1 - found < 2 * (1 - possible)):
        return None
    if possible - found < 0.005:
        return f"{EVICTION}, since the caches are full of contexts that are still needed"
    return (
        f"{EVICTION}, so the caches find {found:.1%} of the prompt tokens, and not {possible:.1%}"
    )


def host_memory_sentences(question: Question, run: Run, row: LayoutResult) -> list[str]:
    """For the best row at its most load, from short runs in proportion to its own figure."""
    load, engine = question.load, prefilling(run.groups).engine
    is_asked = row.sessions or engine.host_cache_gb or EVICTION in row.limited_by
    if not (is_asked and load.yields_to_bounds and run.outcome.cached_lens is not None):
        return []
    loads: dict[float, float] = {}
    like = run
    for gb in _sizes(question, run.groups):
        like = load.most(_with_host_cache(question, run.groups, gb), SCREENING, like)
        is_more = like.served_qps > _WORTHWHILE_GAIN * max(loads.values(), default=0)
        loads[gb] = like.served_qps
        if not is_more and gb > engine.host_cache_gb and len(loads) > 2:
            break
    scale = (row.sessions or row.tokens_per_s) / (loads[engine.host_cache_gb] or run.qps)
    enough = min(gb for gb in loads if _WORTHWHILE_GAIN * loads[gb] >= max(loads.values()))
    if not enough:
        return [f"Host memory for KV would add under {_WORTHWHILE_GAIN - 1:.0%} to {row.layout}."]
    unit = "sessions" if row.sessions else "tokens/s"
    others = ", ".join(f"{scale * qps:,.0f} with {gb:,g} GB" for gb, qps in loads.items() if gb)
    each = "worker" if question.machines[0].device == "cpu" else "GPU"
    extent = "at least" if enough == max(loads) else "up to"
    return [
        f"Host memory is worth having, {extent} --host-cache-gb {enough:g} for each {each}: "
        f"{row.layout} serves about {scale * loads[0]:,.0f} {unit} with none, {others}."
    ]


def _never_evicting(group: WorkerGroup) -> WorkerGroup:
    """A load from this tier takes no time."""
    return structs.replace(
        group,
        engine=structs.replace(group.engine, host_blocks=_AMPLE_BLOCKS),
        costs=structs.replace(costs_of(group), host_token_ms=0.0),
    )


def _sizes(question: Question, groups: Groups) -> list[float]:
    """None, the plan's own, and doublings. The tier is a copy, so only one above the KV helps."""
    engine = prefilling(_with_host_cache(question, groups, _MOST_GB)).engine
    first = math.ceil(math.log2(_CLEAR_GAIN * _MOST_GB * engine.num_blocks / engine.host_blocks))
    sizes = (2.0**power for power in range(first, first + _MOST_SIZES))
    return sorted(
        {0.0, prefilling(groups).engine.host_cache_gb, *(s for s in sizes if s <= _MOST_GB)}
    )


def _with_host_cache(question: Question, groups: Groups, gb: float) -> Groups:
    def changed(group: WorkerGroup) -> WorkerGroup:
        machine, engine = replace(question.machine(group.pool), host_cache_gb=gb), group.engine
        worker = group.pool.shape(machine.device)
        num_blocks = machine.host_blocks(worker, engine.block_size, question.load.request)
        return structs.replace(group, engine=structs.replace(engine, host_blocks=num_blocks))

    return tuple(map(changed, groups))
