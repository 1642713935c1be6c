"""From each layout's trials to its row, and from the rows to a verdict. Pure."""

from collections.abc import Sequence

from msgspec import structs

from deploy.backends import backend_of
from harness.mlperf.rules import ignores_bounds, num_clients
from harness.mlperf.verdict import load_in_words
from harness.results import LayoutResult, LoadPoint
from harness.sweep.search import SearchResult, StopReason, nearest_miss, searches_bounds
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec

DEFAULT_BOUNDS_MISSED = "It misses the default bounds, which count only if you give some."


def empty_row(spec: Spec, layout: str, why: str, predicted: LoadPoint | None) -> LayoutResult:
    return LayoutResult(
        valid=False,
        qps=0.0,
        tokens_per_s=0.0,
        layout=layout,
        basis=backend_of(spec).basis,
        limited_by=why,
        predicted=predicted,
    )


def with_trials(row: LayoutResult, spec: Spec, found: SearchResult) -> LayoutResult:
    shown = found.shown
    if shown is None:
        return row
    if not shown.has_figures:
        return structs.replace(row, limited_by=shown.limited_by or shown.reason)
    if num_clients(spec) or (spec.scenario == "offline" and shown.valid):
        limited_by = shown.limited_by
    elif miss := nearest_miss(found.trials):  # what breaks at the next rate up limits this one
        limited_by = miss.reason if miss.outcome == "too short" else miss.limited_by
    else:
        limited_by = f"its limit was not reached: {found.stop_reason}"
    points = [each.as_point() for each in found.trials if each.has_figures]
    per_device = None
    if shown.valid or spec.concurrency:
        per_device = shown.tokens_per_s / parse_layout(row.layout).num_devices
    return structs.replace(
        row,
        **structs.asdict(shown.as_point()),
        limited_by=limited_by,
        points=tuple(
            sorted(points, key=lambda each: each.concurrency or each.sessions or each.qps)
        ),
        tokens_per_s_per_device=per_device,
        cost_per_million_tokens=(
            spec.price / (per_device * 3600) * 1e6 if spec.price and per_device else None
        ),
    )


def notes_on(layout: str, found: SearchResult) -> list[str]:
    best, miss = found.best, nearest_miss(found.trials)
    notes = [f"{layout}: {note}" for note in (found.shown.notes if found.shown else ())]
    notes += [
        f"{layout}: trial {number} failed, since {trial.reason.rstrip('.')}."
        for number, trial in enumerate(found.trials, 1)
        if trial.process_died
    ]
    if found.concurrency:
        return notes
    if best and miss and miss.load > best.load and found.stop_reason is not StopReason.CONVERGED:
        unit = "sessions" if best.sessions else "queries/s"
        notes.append(
            f"{layout}: its limit is between {best.load:g} and {miss.load:g} {unit}, "
            f"since {found.stop_reason}."
        )
    return notes


def merit(point: LoadPoint) -> tuple[int, float]:
    """More sessions are better; among equals, or without sessions, more tokens/s."""
    return point.sessions or 0, point.tokens_per_s


def ranked(rows: Sequence[LayoutResult], spec: Spec) -> tuple[LayoutResult, ...]:
    """Best first. A layout is too close to call if a rate left untried could make it win."""
    rows = sorted(rows, key=lambda row: (_can_win(row, spec), merit(row)), reverse=True)

    def is_close(row: LayoutResult) -> bool:
        if not searches_bounds(spec):
            room = 1 + spec.precision
        elif held := row.sessions:
            counts = (each.sessions or 0 for each in row.points if not each.valid)
            missed = min((n for n in counts if n > held), default=held * (1 + spec.precision))
            return missed > (rows[0].sessions or 0)
        else:
            misses = (each.qps for each in row.points if not each.valid and each.qps > row.qps)
            room = min(misses, default=row.qps * (1 + spec.precision)) / row.qps
        return row.tokens_per_s * room > rows[0].tokens_per_s

    return tuple(
        structs.replace(row, too_close_to_call=place > 0 and _can_win(row, spec) and is_close(row))
        for place, row in enumerate(rows)
    )


def verdict_of(rows: Sequence[LayoutResult], spec: Spec) -> str:
    best, *others = rows
    rate = f"{best.tokens_per_s:,.{0 if best.tokens_per_s >= 100 else 1}f} tokens/s ({best.basis})"
    if not _can_win(best, spec):
        why = best.limited_by.rstrip(".")
        if spec.sessions and best.sessions:
            load = load_in_words(best.qps, best)
            return f"No layout keeps the bounds {load}. {best.layout}: {why}."
        if not best.concurrency:
            return f"No layout gave a valid result. {best.layout}: {why}."
        return (
            f"No layout keeps the bounds with {best.concurrency:,} in flight. {best.layout} is "
            f"fastest, with {rate}: {why}."
        )
    load = f"{load_in_words(best.qps, best)} at" if best.sessions else "with"
    verdict = f"{best.layout} is best, {load} {rate}"
    if best.concurrency and (per_user := best.tokens_per_s_per_user):
        verdict += f" at {per_user:,.1f} a user"
    if rivals := [row for row in others if _can_win(row, spec)]:
        is_split = parse_layout(best.layout).prefill is not None
        other_kind = [
            row for row in rivals if (parse_layout(row.layout).prefill is None) == is_split
        ]
        rival = (other_kind or rivals)[0]
        ratio = best.tokens_per_s / rival.tokens_per_s
        margin = f"{ratio - 1:.0%} more than" if ratio < 3 else f"{ratio:.1f} times as much as"
        if rival.sessions and not spec.sessions:
            margin = f"against the {rival.sessions:,} of"
        verdict += f", {margin} {rival.layout} ({rival.limited_by})."
    else:
        verdict += ": no other layout has a valid result." if others else "."
    if close := [row.layout for row in rivals if row.too_close_to_call]:
        verdict += f" Too close to call against {', '.join(close)}."
    return verdict if best.valid else f"{verdict} {DEFAULT_BOUNDS_MISSED}"


def _can_win(row: LayoutResult, spec: Spec) -> bool:
    return row.valid or (ignores_bounds(spec) and row.tokens_per_s > 0)
