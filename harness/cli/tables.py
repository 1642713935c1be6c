"""A plan or a sweep, for a terminal."""

import shutil
import sys
from collections.abc import Callable, Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from harness.results import LayoutResult, LoadPoint, Results

MOST_ROWS = 12
_PIPE_WIDTH = 220
_LEAST_WORDS_WIDTH = 36

Cell = Callable[[LayoutResult], str]


def print_results(results: Results, *, every_row: bool = False) -> None:
    shown = results.layouts if every_row else _leading(results)
    columns = {"layout": [_marked_name(row) for row in shown]}
    columns |= {title: [cell(row) for row in shown] for title, cell in _cells(results).items()}
    columns["limited by"] = [row.error or row.limited_by for row in shown]
    keys = _keys(shown)
    if hidden := len(results.layouts) - len(shown):
        keys.append(f"--all lists {hidden} slower layouts.")
    after = [results.verdict, *_published(results)]
    print_page(_heading(results), columns, " ".join(keys), after, results.notes)


def print_page(
    heading: str,
    columns: dict[str, list[str]],
    key: str,
    verdict: Sequence[str],
    notes: Sequence[str],
) -> None:
    """The first column names the rows, and the last has words. Empty columns are left out."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_WIDTH
    names, *figures, words = columns.items()
    figures = [column for column in figures if any(column[1])]
    needed = sum(max(map(len, (title, *cells))) + 2 for title, cells in (names, *figures))
    _print(_text(heading), width)
    print()
    if not any(words[1]):
        _print(_table(names, figures), max(width, needed))
    elif width - needed >= _LEAST_WORDS_WIDTH:
        _print(_table(names, figures, words), width)
    else:  # figures are never cut, so on a narrow terminal the words get a table of their own
        _print(_table(names, figures), max(width, needed))
        print()
        _print(_table(names, [], words), width)
    if key:
        _print(_text(key), width)
    print()
    for paragraph in verdict:
        _print(_text(paragraph), width)
    if notes:
        bullets = Table.grid(padding=(0, 1))
        bullets.add_column()
        bullets.add_column(overflow="fold")
        for note in notes:
            bullets.add_row("-", _text(note))
        print()
        _print(bullets, width)


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _table(
    names: tuple[str, list[str]],
    figures: Iterable[tuple[str, list[str]]],
    words: tuple[str, list[str]] | None = None,
) -> Table:
    table = Table(box=None, pad_edge=False, header_style=None)
    table.add_column(names[0], no_wrap=True)
    cells = [names[1]]
    for title, column in figures:
        table.add_column(title, justify="right", no_wrap=True)
        cells.append(column)
    if words:
        table.add_column(words[0], overflow="fold")
        cells.append(words[1])
    for row in zip(*cells, strict=True):
        table.add_row(*map(_text, row))
    return table


def _print(renderable: RenderableType, width: int) -> None:
    """Through `print`, so that a reader that leaves early ends the command in the usual way."""
    console = Console(width=width, height=25, color_system=None)
    for line in console.render_lines(renderable, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def _text(text: str) -> Text:
    """A file's name or a worker's error is no markup, and must not drive the terminal."""
    return Text("".join(letter if letter.isprintable() else " " for letter in text))


def _leading(results: Results) -> tuple[LayoutResult, ...]:
    """The first rows, and always the best aggregated layout. What was asked for is never hidden."""
    if results.spec.layouts or results.basis != "predicted":
        return results.layouts
    aggregated = next((each for each in results.layouts if "P" not in each.layout), None)
    rest = results.layouts[MOST_ROWS:]
    return (*results.layouts[:MOST_ROWS], *(each for each in rest if each is aggregated))


def _heading(results: Results) -> str:
    spec, bounds = results.spec, results.bounds
    counts = spec.gpus or {spec.device: spec.devices or 0}
    machine = " and ".join(f"{count} x {kind}" if count else kind for kind, count in counts.items())
    parts = [f"{results.basis.capitalize()}: {spec.model} on {machine}", spec.workload]
    load = f"{spec.sessions:,} sessions" if spec.sessions else spec.scenario.title()
    parts.append(f"{spec.concurrency:,} in flight" if spec.concurrency else load)
    if spec.scenario != "offline":
        parts.append(
            f"p{bounds.percentile:g} TTFT {bounds.ttft_ms:,g} ms and TPOT {bounds.tpot_ms:,g} ms"
        )
    return ", ".join(filter(None, parts))


def _cells(results: Results) -> dict[str, Cell]:
    tail = f"p{results.bounds.percentile:g}"
    closed_loop: dict[str, Cell] = {
        "a user": lambda row: number(row.tokens_per_s_per_user),
        "TTFT p50": lambda row: number(row.ttft_median_ms),
        "TPOT p50": lambda row: number(row.tpot_median_ms),
    }
    has_most_sessions = not results.spec.sessions and any(row.sessions for row in results.layouts)
    rate: dict[str, Cell] = {"tokens/s": lambda row: number(row.tokens_per_s or None)}
    forecast: dict[str, Cell] = {
        "predicted": lambda row: _predicted(row.predicted, has_most_sessions),
        "range": lambda row: _range(row.predicted or row),
    }
    is_closed = results.spec.concurrency is not None
    has_hits = any(row.cache_hit_rate for row in results.layouts)
    return {
        "valid": lambda row: "yes" if row.valid else "no",
        "sessions": _sessions,
        **(forecast | rate if has_most_sessions else rate | forecast),
        "a device": lambda row: number(row.tokens_per_s_per_device),
        **(closed_loop if is_closed else {}),
        "queries/s": lambda row: number(row.qps) if row.tokens_per_s else "",
        f"TTFT {tail}": lambda row: number(row.ttft_at_percentile_ms or row.ttft_p99_ms),
        f"TPOT {tail}": lambda row: number(row.tpot_at_percentile_ms or row.tpot_p99_ms),
        "TPOT mean": lambda row: "" if is_closed else number(row.tpot_mean_ms),
        "cached": lambda row: _share(row.cache_hit_rate) if has_hits else "",
        "from host": lambda row: _share(row.host_hit_rate),
        "of limit": lambda row: _share(row.share_of_limit),
        "per Mtok": lambda row: number(row.cost_per_million_tokens),
        "batch/tokens": _settings,
    }


def _sessions(point: LoadPoint) -> str:
    return f"{point.sessions:,}" if point.sessions else ""


def _predicted(point: LoadPoint | None, has_most_sessions: bool) -> str:
    if point is None:
        return ""
    return _sessions(point) if has_most_sessions else number(point.tokens_per_s)


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _marked_name(row: LayoutResult) -> str:
    return row.layout + " ~" * row.too_close_to_call + " ?" * (row.tuned is False)


def _range(point: LoadPoint) -> str:
    if point.sessions_high:
        return f"{point.sessions_low:,}-{point.sessions_high:,}"
    low, high = point.tokens_per_s_low, point.tokens_per_s_high
    return "" if low is None or high is None else f"{number(low) if low else 0}-{number(high)}"


def _settings(row: LayoutResult) -> str:
    limits = (
        "engine's" if each.engine_chooses_limits else f"{each.max_batch_size}/{each.max_num_tokens}"
        for each in (group.engine for group in row.groups)
    )
    return " + ".join(limits) + " h" * _holds(row)


def _holds(row: LayoutResult) -> bool:
    return any(group.holds_first_token for group in row.groups)


def _keys(shown: Sequence[LayoutResult]) -> list[str]:
    meanings: dict[str, Callable[[LayoutResult], object]] = {
        "Latencies are in ms.": lambda row: row.ttft_p99_ms,
        "The range is the planner's error.": lambda row: _range(row.predicted or row),
        "Cached is the share of prompt tokens not computed.": lambda row: row.cache_hit_rate,
        "From host is the part of that share which was loaded from host memory.": lambda row: (
            row.host_hit_rate is not None
        ),
        "~ is too close to call against the best.": lambda row: row.too_close_to_call,
        "? is not tuned: name it with --layout to tune it.": lambda row: row.tuned is False,
        "h holds the first token until decode has the KV.": _holds,
    }
    return [meaning for meaning, applies in meanings.items() if any(map(applies, shown))]


def _published(results: Results) -> list[str]:
    if results.published is None:
        return []
    published = results.published
    return [
        f"The best published result is {published.tokens_per_s:,.0f} tokens/s ({published.source})."
    ]
