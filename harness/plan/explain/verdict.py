"""A plan's answer, in a few sentences.

`ranked` are the rows that meet the bounds that count, best first, and `rest` are the others.
`unit` is what the rows' rates, or the load that was asked for, are counted in.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from harness.plan.explain.ranking import (
    contenders,
    high_end,
    is_aggregated,
    low_end,
    unsettled_rival,
    upsets,
)
from harness.plan.search.candidates import complexity, kind_of
from harness.results import LayoutResult, Offer
from splitserve.config.layout import parse_layout

Rows = Sequence[LayoutResult]

_MOST_NAMED = 3


def none_valid(rest: Rows, unit: str = "tokens/s") -> str:
    answer = f"No layout meets the bounds. The nearest is {rest[0].layout}: {rest[0].limited_by}."
    hopeful = max(rest, key=high_end)
    if high_end(hopeful) and not hopeful.concurrency:  # a closed loop's range ignores the bounds
        answer += (
            f" At the high end of the range {hopeful.layout} does, with {high_end(hopeful):,.0f} "
            f"{unit}: {_sweep((hopeful.layout,))}"
        )
    return answer


def at_most_load(ranked: Rows, rest: Rows, error: float, unit: str = "tokens/s") -> str:
    best = ranked[0]
    answer = f"{best.layout} is predicted to serve {_rate(best, unit)}"
    if best.concurrency:
        answer = f"With {best.concurrency:,} in flight, {answer}"
        if best.tokens_per_s_per_user:
            answer += f" at {best.tokens_per_s_per_user:,.1f} a user"
    failure = "misses the bounds" if best.concurrency else "has no valid rate"
    answer += f"{_against_other_kind(ranked, rest, failure)}."
    if not best.valid:
        answer += " It misses the default bounds, which count only if you give some."
    if not low_end(best):
        answer += " At the low end it meets the bounds at no rate."
    return " ".join((answer, *_apart(ranked, unit), *_doubts(ranked, error, unit)))


def at_given_rate(rows: Rows, qps: float, unit: str = "queries/s") -> str:
    best, num_valid = rows[0], sum(each.valid for each in rows)
    at = f"At {qps:g} {unit}"
    if not best.valid:
        return f"{at} no layout meets the bounds. The nearest is {best.layout}: {best.limited_by}."
    if len(rows) == 1:
        return f"{at} {best.layout} is predicted to be {best.limited_by}."
    return (
        f"{at} the bounds are predicted to hold for {num_valid} of {len(rows)} layouts, "
        f"and {best.layout} has the most room."
    )


def of_offers(
    offers: Sequence[Offer],
    qps: float,
    spare: int,
    unit: str = "queries/s",
    *,
    has_both_kinds: bool = True,
) -> str:
    """For `size`. The cheapest is first. The user may have named only splits, or none."""
    best, *others = offers
    if best.layout is None or best.replicas is None:
        return f"No offer serves {qps:g} {unit} within the bounds."
    bought: Counter[str] = Counter()
    for pool in parse_layout(best.layout).pools:
        bought[pool.device or best.device] += best.replicas * pool.num_devices
    devices = " and ".join(f"{count} x {kind}" for kind, count in bought.items())
    spares = f" ({spare} spare)" * bool(spare)
    words = (
        f"The cheapest fleet for {qps:g} {unit} is {best.replicas} x {best.layout}{spares} on "
        f"{devices}, at {best.price_per_hour:,.2f} an hour."
    )
    if not has_both_kinds:
        words += " The layouts that you named do not compare splitting with not splitting."
    elif best.aggregated is None:
        words += " No aggregated fleet was found that meets the bounds."
    elif best.aggregated.layout == best.layout:
        words += " Splitting saves nothing."
    elif best.saving is not None and best.saving > 0:
        words += f" That is {best.saving:.0%} less than not splitting"
        row = best.plan.layouts[0] if best.plan else None
        is_unsettled = row and low_end(row) < (1 - best.saving) * row.tokens_per_s
        words += ", which is within the planner's error." if is_unsettled else "."
    if others and (next_price := others[0].price_per_hour):
        words += f" The next offer, {others[0].device}, costs {next_price:,.2f}."
    return words


def _rate(row: LayoutResult, unit: str) -> str:
    return f"{row.tokens_per_s:,.0f} {unit} ({low_end(row):,.0f} to {high_end(row):,.0f})"


def _against_other_kind(ranked: Rows, rest: Rows, failure: str) -> str:
    best = ranked[0]
    others = (row for row in (*ranked, *rest) if is_aggregated(row) != is_aggregated(best))
    rival = next(others, None)
    if rival is None or any(_apart(ranked)):  # it would be set against fewer GPUs
        return ""
    name = f"the best {kind_of(parse_layout(rival.layout))} layout"
    if rival in rest:
        return f", where {name} {failure}"
    return f", {_compared(best.tokens_per_s, rival.tokens_per_s)} {name}, {rival.layout}"


def _compared(ours: float, theirs: float) -> str:
    if abs(gain := ours / theirs - 1) < 0.0005:
        return "the same as"
    return f"{abs(gain):.{int(abs(gain) < 0.1)}%} {'more' if gain > 0 else 'less'} than"


def _apart(ranked: Rows, unit: str = "tokens/s") -> Iterator[str]:
    """A layout has one generating pool, so each kind of GPU may do more with one of its own."""
    if ranked[0].concurrency:  # they would each have all the clients
        return
    told = []
    for how, rows in (
        ("a deployment", ranked),
        ("an aggregated one", filter(is_aggregated, ranked)),
    ):
        leaders: dict[object, LayoutResult] = {}
        for row in rows:
            if len(kinds := {pool.device for pool in parse_layout(row.layout).pools}) == 1:
                leaders.setdefault(kinds.pop(), row)
        names = " and ".join(row.layout for row in leaders.values())
        if len(leaders) > 1 and names not in told:
            told.append(names)
            total = sum(row.tokens_per_s for row in leaders.values())
            yield (
                f"With {how} for each kind of GPU, {names} serve {total:,.0f} {unit} "
                f"together, {_compared(total, ranked[0].tokens_per_s)} {ranked[0].layout}."
            )


def _doubts(ranked: Rows, error: float, unit: str) -> Iterator[str]:
    best, close = ranked[0], [row for row in ranked if row.too_close_to_call]
    if close:
        named = ", ".join(row.layout for row in close[:_MOST_NAMED])
        more = f" and {len(close) - _MOST_NAMED} more" * (len(close) > _MOST_NAMED)
        is_safest = all(low_end(row) < low_end(best) for row in close if row.tuned)
        is_slower = close[0].tokens_per_s > best.tokens_per_s
        why = f"; {best.layout} has the best low end" * (is_slower and is_safest)
        within = f"within the planner's own error of {error:.0%}"
        yield f"Too close to call against {named}{more}, {within}{why}."
    if rival := unsettled_rival(ranked):
        yield (
            "Whether to split is within the planner's error: "
            f"{rival.layout} is predicted to serve {_rate(rival, unit)}."
        )
    if leads := [
        f"{where} {layout} leads, with {tokens_per_s:,.0f} against {against:,.0f}"
        for where, layout, tokens_per_s, against in upsets(ranked)
    ]:
        yield f"The winner changes inside the range: {'; '.join(leads)}."
    if layouts := contenders(ranked):
        yield _sweep(layouts)
    elif close:
        yield _sweep((best.layout, close[0].layout))
    simplest = min((best, *close), key=lambda row: complexity(parse_layout(row.layout)))
    if simplest is not best:
        yield f"The simplest of them to run is {simplest.layout}."


def _sweep(layouts: Sequence[str]) -> str:
    flags = " ".join(f"--layout {layout}" for layout in layouts)
    return f"`splitserve sweep {flags}`, with this plan's other options, settles it."
