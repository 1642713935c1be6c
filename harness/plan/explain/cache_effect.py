"""What the prefix cache does to a plan's answer, found by planning roughly without it."""

from collections.abc import Sequence

from msgspec import structs

from harness.plan.costs.machines import Machine
from harness.plan.explain.ranking import TIE
from harness.plan.progress import Progress
from harness.plan.search.candidates import complexity
from harness.plan.search.closed_loop import ClosedLoopSearch
from harness.plan.search.layout_search import LayoutSearch
from harness.plan.search.runs import Runs
from harness.plan.search.settings import Sizer
from harness.results import LayoutResult, WithoutCache
from splitserve.config.layout import Layout, parse_layout

NOTABLE_HIT_RATE = 0.005


def has_hits(row: LayoutResult) -> bool:
    return (row.cache_hit_rate or 0) >= NOTABLE_HIT_RATE


def without_cache(
    runs: Runs,
    machine: Machine,
    layouts: Sequence[Layout],
    rows: Sequence[LayoutResult],
    progress: Progress,
) -> WithoutCache:
    """`rows` are the plan's, each at its best rate or in the closed loop, the best first."""
    progress.stage = "planning without the prefix cache"
    chosen, spec = parse_layout(rows[0].layout), structs.replace(runs.spec, prefix_caching=False)
    uncached, sizer = Runs(spec, runs.workload), Sizer(spec, machine, runs.workload)
    rates = _rough_tokens_per_s(uncached, sizer, layouts, chosen)
    if not rates:
        return WithoutCache(best=None, tokens_per_s=0.0, changes_best=True)
    tied = [layout for layout, rate in rates.items() if TIE * rate >= max(rates.values())]
    best = chosen if chosen in tied else min(tied, key=complexity)
    with_cache = next((row.tokens_per_s for row in rows if row.layout == str(best)), 0.0)
    # The choice matters if either winner is clearly behind on the other's ground.
    share = min(rates.get(chosen, 0.0) / rates[best], with_cache / rows[0].tokens_per_s)
    changes_best = share < 1 - machine.error
    return WithoutCache(best=str(best), tokens_per_s=rates[best], changes_best=changes_best)


def cache_sentences(best: LayoutResult, other: WithoutCache | None) -> list[str]:
    """For the verdict."""
    if not has_hits(best):
        return []
    sentences = [
        f"{best.layout} finds {best.cache_hit_rate:.0%} of the prompt tokens in its caches."
    ]
    if other and other.best is None:
        sentences.append("Without the cache no layout would meet the bounds.")
    elif other:
        best_then = f"{other.best} would be best, with about {other.tokens_per_s:,.0f} tokens/s"
        if other.changes_best:
            sentences.append(f"The cache changes the best layout: without it {best_then}.")
        else:
            doubt = ", but too close to call against it" * (other.best != best.layout)
            sentences.append(f"Without the cache {best_then}{doubt}.")
    return sentences


def _rough_tokens_per_s(
    runs: Runs, sizer: Sizer, layouts: Sequence[Layout], also: Layout
) -> dict[Layout, float]:
    """Of the layouts tried that meet the bounds that count."""
    if runs.spec.concurrency:
        loop = ClosedLoopSearch(runs, sizer, runs.spec.concurrency, Progress())
        loop.try_best(layouts)
        loop.try_each([also])
        return {each: loop.score(each)[1] for each in loop.found if loop.counts(each)}
    search = LayoutSearch(runs, sizer)
    search.try_roughly(layouts, also=[also], widely=True)
    search.rates[also] = max(search.rates[also], search.tune(also), key=lambda rate: rate.qps)
    return {each: search.score(each) for each, rate in search.rates.items() if rate.qps}
