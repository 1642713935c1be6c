"""The report's figures as CSV, in which no cell can become a spreadsheet's formula."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence

from harness.mlperf.records import Performance
from harness.report.chart import by_load
from harness.results import LayoutResult, LoadPoint, MapCell, Results, Stages

_POINT = tuple(name for name in LoadPoint.__struct_fields__ if name != "stages")
_STAGES = Stages.__struct_fields__
_LAYOUT = (
    "tokens_per_s_per_device",
    "cost_per_million_tokens",
    "share_of_limit",
    "too_close_to_call",
    "limited_by",
    "error",
    "tuned",
)
_PREDICTED = (
    "qps",
    "tokens_per_s",
    "ttft_p99_ms",
    "tpot_p99_ms",
    "tokens_per_s_low",
    "tokens_per_s_high",
    "sessions",
)
_CONFIRMED = ("valid", "qps", "tokens_per_s")
_TRIAL = (
    *("valid", "outcome", "concurrency", "qps", "goodput_qps", "steady_goodput_qps"),
    *("tokens_per_s", "tokens_per_s_per_user", "num_queries", "num_refused"),
    *(
        f"{metric}_{statistic}_ms"
        for metric in ("ttft", "tpot", "latency")
        for statistic in ("mean", "median", "p90", "p99")
    ),
    *("reason", "cache_hit_rate", "sessions", "host_hit_rate"),
)
# Where commas are decimal marks, a spreadsheet starts a new cell at a semicolon, quoted or not.
_FORMULA = re.compile(r"(^|;)(?=[ \"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def csv_tables(results: Results) -> dict[str, str]:
    """Each file's text by its name. One without rows is there too, to replace an older one."""
    beside = [f"predicted_{name}" for name in _PREDICTED]
    beside += [f"confirmed_{name}" for name in _CONFIRMED]
    return {
        "layouts.csv": _table(
            ["layout", "basis", "best", *_POINT, *_STAGES, *_LAYOUT, *beside],
            (_layout_row(each, results) for each in results.layouts),
        ),
        "points.csv": _table(
            ["layout", "basis", *_POINT, *_STAGES],
            (
                [each.layout, each.basis, *_point_cells(point)]
                for each in results.layouts
                for point in by_load(each.points)
            ),
        ),
        "winner_map.csv": _table(
            ["basis", *MapCell.__struct_fields__],
            (["predicted", *_cells(c, MapCell.__struct_fields__)] for c in results.winner_map),
        ),
    }


def bench_csv(result: Performance) -> str:
    rows = ([result.basis, *_cells(each, _TRIAL)] for each in by_load(result.trials))
    return _table(["basis", *_TRIAL], rows)


def _layout_row(result: LayoutResult, results: Results) -> list[object]:
    return [
        result.layout,
        result.basis,
        result.layout == results.best,
        *_point_cells(result),
        *_cells(result, _LAYOUT),
        *_cells(result.predicted, _PREDICTED),
        *_cells(result.confirmed, _CONFIRMED),
    ]


def _point_cells(point: LoadPoint) -> list[object]:
    return _cells(point, _POINT) + _cells(point.stages, _STAGES)


def _cells(source: object | None, names: Sequence[str]) -> list[object]:
    return [None if source is None else getattr(source, name) for name in names]


def _table(header: list[str], rows: Iterable[list[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_written, row) for row in rows)
    return text.getvalue()


def _written(cell: object) -> object:
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return f"{cell:.9g}" if math.isfinite(cell) else None
    if isinstance(cell, str):
        return _FORMULA.sub(r"\1'", " ".join(cell.replace("\0", " ").split()))
    return cell
