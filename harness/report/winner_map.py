"""The winner map's cells as a grid: request lengths across, TPOT bounds down."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.report.entries import kind_of
from harness.report.wording import change, number
from harness.results import MapCell
from splitserve.config.layout import parse_layout

_CLEAR_GAIN = 1.15  # over the aggregated baseline, from which a cell has the full colour


@dataclass(frozen=True)
class Square:
    winner: str
    detail: str
    tip: str
    style: str


@dataclass(frozen=True)
class Grid:
    lengths: list[tuple[int, int]]  # of prompt and answer
    rows: dict[float, list[Square | None]]  # by TPOT bound


def grid_of(cells: Sequence[MapCell]) -> Grid | None:
    if not cells:
        return None
    squares = {(c.tpot_ms, (c.prompt_tokens, c.output_tokens)): _square(c) for c in cells}
    lengths = sorted({each for _, each in squares})
    bounds = sorted({bound for bound, _ in squares})
    return Grid(lengths, {b: [squares.get((b, each)) for each in lengths] for b in bounds})


def _square(cell: MapCell) -> Square:
    if cell.best is None:
        return Square("none", "", "No layout meets the bounds.", "none")
    kind, baseline = kind_of(parse_layout(cell.best)), cell.aggregated_tokens_per_s
    tip = f"{number(cell.tokens_per_s)} tokens/s; aggregated {number(baseline)} (predicted)"
    if kind == "aggregated":
        detail = ""
    else:
        detail = change(cell.tokens_per_s, baseline) if baseline > 0 else "only a split"
    winner = f"{cell.best}\u00a0\u2248" if cell.too_close_to_call else cell.best
    if kind != "aggregated" and cell.tokens_per_s >= _CLEAR_GAIN * baseline:
        return Square(winner, detail, tip, f"{kind} clear")
    return Square(winner, detail, tip, f"{kind} close" if cell.too_close_to_call else kind)
