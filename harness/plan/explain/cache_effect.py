"""What the prefix cache does to a plan's answer, found by planning roughly without it."""

from collections.abc import Sequence
from dataclasses import replace

from harness.plan.explain.ranking import TIE
from harness.plan.search.candidates import Candidates, complexity
from harness.plan.search.most_load import try_roughly
from harness.plan.search.trials import Trials
from harness.results import LayoutResult, WithoutCache
from splitserve.config.layout import parse_layout

NOTABLE_HIT_RATE = 0.005


def has_hits(row: LayoutResult) -> bool:
    return (row.cache_hit_rate or 0) >= NOTABLE_HIT_RATE


def without_cache(
    plan: Trials, candidates: Candidates, rows: Sequence[LayoutResult]
) -> WithoutCache:
    """`rows` are the plan's, each at its most load, the best first."""
    plan.progress.stage = "planning without the prefix cache"
    chosen, question = parse_layout(rows[0].layout), plan.question
    trials = Trials(replace(question, choices=replace(question.choices, prefix_caching=False)))
    try_roughly(trials, candidates)
    trials.tune(chosen)
    rates = {layout: score for layout in trials.runs if (score := trials.score(layout)) > 0}
    if not rates:
        return WithoutCache(best=None, tokens_per_s=0.0, changes_best=True)
    tied = [layout for layout, rate in rates.items() if TIE * rate >= max(rates.values())]
    best = chosen if chosen in tied else min(tied, key=complexity)
    with_cache = next((row.tokens_per_s for row in rows if row.layout == str(best)), 0.0)
    # The choice matters if either winner is clearly behind on the other's ground.
    share = min(rates.get(chosen, 0.0) / rates[best], with_cache / rows[0].tokens_per_s)
    changes_best = share < 1 - question.error
    return WithoutCache(best=str(best), tokens_per_s=rates[best], changes_best=changes_best)


def cache_sentences(best: LayoutResult, other: WithoutCache | None) -> list[str]:
    """For the verdict."""
    if not has_hits(best):
        return []
    host = f", and loads {best.host_hit_rate:.0%} from the host's" if best.host_hit_rate else ""
    sentences = [
        f"{best.layout} finds {best.cache_hit_rate:.0%} of the prompt tokens in its caches{host}."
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
