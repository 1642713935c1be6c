"""A plan or a sweep, for a terminal."""

import shutil
import sys
import textwrap
from collections.abc import Callable

from harness.results import LayoutResult, Results

MOST_ROWS = 12
_LEAST_WORDS_WIDTH = 36

Column = tuple[str, Callable[[LayoutResult], str]]


def print_results(results: Results, *, every_row: bool = False) -> None:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 200
    shown = results.layouts if every_row else _leading(results)
    paragraphs = [_heading(results), _table(results, shown, width)]
    if hidden := len(results.layouts) - len(shown):
        paragraphs[-1] += f"\n... and {hidden} slower layouts; --json lists them."
    after = [results.verdict, *_published(results)]
    paragraphs.append("\n".join(_wrapped(text, width) for text in after))
    if results.notes:
        paragraphs.append("\n".join(_wrapped(f"- {note}", width, "  ") for note in results.notes))
    print("\n\n".join(paragraphs))


def _leading(results: Results) -> tuple[LayoutResult, ...]:
    """The first rows, and always the best aggregated layout. What was asked for is never hidden."""
    if results.spec.layouts or results.basis != "predicted":
        return results.layouts
    aggregated = next((each for each in results.layouts if "P" not in each.layout), None)
    rest = results.layouts[MOST_ROWS:]
    return (*results.layouts[:MOST_ROWS], *(each for each in rest if each is aggregated))


def _heading(results: Results) -> str:
    spec, bounds = results.spec, results.bounds
    machine = f"{spec.devices} x {spec.device}" if spec.devices else spec.device
    parts = [f"{results.basis.capitalize()}: {spec.model} on {machine}", spec.workload]
    parts.append(spec.scenario.capitalize())
    if spec.scenario != "offline":
        parts.append(
            f"p{bounds.percentile:g} TTFT {bounds.ttft_ms:,g} ms and TPOT {bounds.tpot_ms:,g} ms"
        )
    return _printable(", ".join(filter(None, parts)))


def _columns(results: Results) -> list[Column]:
    def when_run(cell: Callable[[LayoutResult], str]) -> Callable[[LayoutResult], str]:
        return lambda each: cell(each) if each.tokens_per_s else ""

    tail = f"p{results.bounds.percentile:g}"
    return [
        ("valid", lambda each: "yes" if each.valid else "no"),
        ("tokens/s", when_run(lambda each: _number(each.tokens_per_s))),
        ("predicted", lambda each: _number(each.predicted and each.predicted.tokens_per_s)),
        ("a device", lambda each: _number(each.tokens_per_s_per_device)),
        ("queries/s", when_run(lambda each: _number(each.qps))),
        (f"TTFT {tail}", lambda each: _number(each.ttft_at_percentile_ms or each.ttft_p99_ms)),
        (f"TPOT {tail}", lambda each: _number(each.tpot_at_percentile_ms or each.tpot_p99_ms)),
        ("TPOT mean", lambda each: _number(each.tpot_mean_ms)),
        ("of limit", lambda each: f"{each.share_of_limit:.0%}" if each.share_of_limit else ""),
        ("per Mtok", lambda each: _number(each.cost_per_million_tokens)),
        ("batch/tokens", _settings),
    ]


def _table(results: Results, shown: tuple[LayoutResult, ...], width: int) -> str:
    names = ["layout", *(each.layout + " ~" * each.too_close_to_call for each in shown)]
    lines = [name.ljust(max(map(len, names))) for name in names]
    for title, cell in _columns(results):
        cells = [title, *map(cell, shown)]
        if any(cells[1:]):
            size = max(map(len, cells))
            lines = [f"{line}  {text:>{size}}" for line, text in zip(lines, cells, strict=True)]
    words = ["limited by", *(each.error or each.limited_by for each in shown)]
    indent = len(lines[0]) + 2
    if width - indent >= _LEAST_WORDS_WIDTH:
        rows = [
            f"{line}  {_wrapped(' ' * indent + text, width, ' ' * indent).lstrip()}"
            for line, text in zip(lines, words, strict=True)
        ]
    else:  # on a narrow terminal the words go beneath their row
        rows = lines[:1] + [
            f"{line}\n{_wrapped('    ' + text, width, '    ')}"
            for line, text in zip(lines[1:], words[1:], strict=True)
        ]
    keys = ["Latencies are in ms."] * any(each.ttft_p99_ms for each in shown)
    keys += ["~ is too close to call against the best."] * any("~" in name for name in names)
    return "\n".join([*rows, " ".join(keys)]).rstrip()


def _settings(result: LayoutResult) -> str:
    engines = (group.engine for group in result.groups)
    return " + ".join(f"{each.max_batch_size}/{each.max_num_tokens}" for each in engines)


def _published(results: Results) -> list[str]:
    if results.published is None:
        return []
    published = results.published
    return [
        f"The best published result is {published.tokens_per_s:,.0f} tokens/s ({published.source})."
    ]


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _wrapped(text: str, width: int, indent: str = "") -> str:
    return textwrap.fill(
        _printable(text),
        max(width, len(indent) + 20),
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _printable(text: str) -> str:
    """A file's name or a worker's error must not drive the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
