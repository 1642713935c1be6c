"""What the page opens with, for a reader who decides and pays: what to run, its cost, its gain."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from deploy.backends import backend_of
from harness.report.chart import offered_load
from harness.report.entries import KINDS, Entry, best_of
from harness.report.summary import Tile
from harness.report.wording import change, counted, demand, load, money, number
from harness.results import LayoutResult, Results, Sizing
from splitserve.config.spec import Spec

HOURS_A_MONTH = 730  # a twelfth of a year
_ADVICE = {"aggregated": "Do not split", "split": "Split", "hybrid": "Split some of the requests"}
_SERVES = {
    "predicted": "is predicted to serve",
    "emulated": "served, in emulation,",
    "measured": "served",
}


@dataclass(frozen=True)
class Answer:
    words: str
    tiles: dict[str, Tile]  # by their titles


def answer_of(results: Results, entries: Sequence[Entry], sizing: Sizing | None) -> Answer | None:
    """With a sizing, `results` are those of one replica of its cheapest fleet."""
    best = next((each for each in entries if each.is_best), None)
    if best is None:
        return None
    spec, backend = results.spec, backend_of(results.spec)
    unit, counts = "CPU core" if spec.device == "cpu" else "GPU", _devices(best, spec)
    if sizing:
        offer = sizing.offers[0]
        advice, gain = _against_unsplit_fleet(best, sizing)
        outcome = f", {sizing.spare} of them spare" * bool(sizing.spare)
        outcome += f". No cheaper fleet was found for {demand(sizing)}"
        per_hour, per_million = offer.price_per_hour, offer.cost_per_million_tokens
    else:
        advice, gain = _against_other_kind(best, entries, results, unit)
        outcome = _what_it_serves(best.result, spec)
        per_hour = spec.price and spec.price * counts.total()
        tokens_per_hour = 3600 * spec.replicas * best.result.tokens_per_s
        per_million = 1e6 * per_hour / tokens_per_hour if per_hour and tokens_per_hour else None
    if per_hour:
        month = Tile(money(HOURS_A_MONTH * per_hour), f"{HOURS_A_MONTH} hours at {money(per_hour)}")
        million = Tile(money(per_million), "at that load, day and night")
    else:
        command = "plan" if results.basis == "predicted" else "sweep"
        month = Tile("No price", f"run `{command}` again with `--price`, for one {unit}-hour")
        million = Tile("No price", "`--price` gives this too")
    kinds = [
        f"{count:,} " * (len(counts) > 1) + kind.upper().replace("-", " ")
        for kind, count in counts.items()
    ]
    engine = backend.title if backend.image else backend.name.capitalize()
    words = f"{advice}. " * bool(advice) + (
        "Run " if advice in _ADVICE.values() else "The leader is "
    )
    words += f"{spec.replicas:,} replicas of " * (spec.replicas > 1)
    return Answer(
        f"{words}{best.name} ({best.in_words}){outcome}.",
        {
            "Engine": Tile(engine, ""),
            f"{unit}s": Tile(f"{counts.total():,}", " and ".join(kinds) * (unit == "GPU")),
            "Cost a month": month,
            "Cost of a million generated tokens": million,
            "Gain over not splitting": gain,
        },
    )


def _devices(best: Entry, spec: Spec) -> Counter[str]:
    """Of all the replicas, by kind."""
    counts = Counter[str]()
    for pool in best.layout.pools:
        counts[pool.device or spec.device] += pool.num_devices * spec.replicas
    if spec.oversubscribe and spec.devices and len(counts) == 1:
        counts &= Counter(dict.fromkeys(counts, spec.devices * spec.replicas))
    return counts


def _what_it_serves(result: LayoutResult, spec: Spec) -> str:
    words = f". {'Each replica' if spec.replicas > 1 else 'That'} {_SERVES[result.basis]} "
    tokens = f"{number(result.tokens_per_s)} tokens/s"
    if result.sessions:
        words += f"{counted(result.sessions, 'session')} at once, with {tokens}"
    else:
        words += f"{tokens} {load(result)}"
    if result.valid and spec.scenario != "offline":
        words += ", within the latency bounds"
    if result.confirmed and not result.confirmed.valid:
        words += ", but not again when it was run as it would be deployed"
    return words


def _against_other_kind(
    best: Entry, entries: Sequence[Entry], results: Results, unit: str
) -> tuple[str, Tile]:
    """The advice, if the results support any, and the gain."""
    is_split = best.kind != "aggregated"
    others = [each for each in entries if (each.kind != "aggregated") != is_split]
    rival, other = best_of(others, *KINDS), "unsplit" if is_split else "split"
    if rival is None:
        rows = (each.result for each in others if not each.result.error)
        if not any(row.qps or row.basis == "predicted" for row in rows):
            return "", Tile("Not compared", f"no {other} layout has a result")
        value = "Only a split works" if is_split else "None"
        return _ADVICE[best.kind], Tile(value, f"no {other} layout meets the bounds")
    if offered_load(rival.result) == offered_load(best.result) and not best.result.concurrency:
        load_word = "load" if best.result.sessions else "rate"
        gain = Tile(f"None at this {load_word}", f"{rival.name} meets the bounds too")
        return f"At this {load_word}, either way will do", gain
    pair = (best, rival) if is_split else (rival, best)
    measure = "sessions" if best.result.sessions and rival.result.sessions else "tokens/s"
    field = measure.replace("/", "_per_")
    rates = [getattr(each.result, field) / each.layout.num_devices for each in pair]
    has_one_basis = best.result.basis == rival.result.basis
    names = [each.name + f" ({each.result.basis})" * (not has_one_basis) for each in pair]
    advice = _ADVICE[best.kind]
    if best.layout.num_devices != rival.layout.num_devices:
        measure = f"{measure} a {unit}"
        advice = advice if (rates[0] > rates[1]) == is_split else ""  # it may win by size alone
    if rival.result.too_close_to_call or rival.name in results.contenders:
        advice = "Whether to split is too close to call"
    gain = Tile(change(*rates), f"{measure} of {names[0]} against {names[1]}")
    return advice, gain if rates[0] > rates[1] else Tile("None", f"{gain.value} {gain.caption}")


def _against_unsplit_fleet(best: Entry, sizing: Sizing) -> tuple[str, Tile]:
    """The cheapest of any offer, which need not be of the winner's GPUs."""
    price, advice = sizing.offers[0].price_per_hour or 0, _ADVICE[best.kind]
    fleets = [each.aggregated for each in sizing.offers if each.aggregated]
    unsplit = min(fleets, key=lambda each: each.price_per_hour, default=None)
    if unsplit is None:
        return "", Tile("Not compared", "no unsplit fleet was found")
    if best.kind == "aggregated":
        return advice, Tile("None", "no cheaper split fleet was found")
    if (saved := unsplit.price_per_hour - price) <= 0:
        return "Splitting saves nothing", Tile("None", "an unsplit fleet costs the same")
    caption = f"{money(HOURS_A_MONTH * saved)} a month less than the cheapest unsplit fleet"
    return advice, Tile(f"{saved / unsplit.price_per_hour:.0%} cheaper", caption)
