"""Each layout's result with its shape, and which layouts a figure has room for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from harness.mlperf.rules import ignores_bounds
from harness.report.wording import counted
from harness.results import LayoutResult, Results
from splitserve.config.deployment import Basis
from splitserve.config.layout import Layout, parse_layout

Kind = Literal["aggregated", "split", "hybrid"]
KINDS: tuple[Kind, ...] = ("aggregated", "split", "hybrid")
BASES: tuple[Basis, ...] = ("measured", "emulated", "predicted")


@dataclass(frozen=True, eq=False)
class Entry:
    result: LayoutResult
    layout: Layout
    is_best: bool
    can_win: bool  # it is valid, or ran in a closed loop that was given no bounds

    @property
    def name(self) -> str:
        return self.result.layout

    @property
    def kind(self) -> Kind:
        return kind_of(self.layout)

    @property
    def has_rate(self) -> bool:
        """A closed loop's tokens/s holds whether or not it keeps the bounds."""
        return self.result.valid or bool(self.result.concurrency and self.result.tokens_per_s)

    @property
    def in_words(self) -> str:
        return " and ".join(
            counted(pool.count, f"{pool.role} worker")
            + (f" of {size} devices" if (size := pool.num_devices // pool.count) > 1 else "")
            + (f" on {pool.device.upper()}" if pool.device else "")
            for pool in self.layout.pools
        )


def kind_of(layout: Layout) -> Kind:
    return "aggregated" if layout.prefill is None else "hybrid" if layout.is_hybrid else "split"


def entries_of(results: Results) -> list[Entry]:
    """Best first, as in the results."""
    return [
        Entry(
            each,
            parse_layout(each.layout),
            each.layout == results.best,
            each.valid or (ignores_bounds(results.spec) and each.tokens_per_s > 0),
        )
        for each in results.layouts
    ]


def best_of(entries: Iterable[Entry], *kinds: Kind) -> Entry | None:
    """The first layout of one of these kinds that can win."""
    return next((each for each in entries if each.can_win and each.kind in kinds), None)


def first_of_each_kind(entries: Sequence[Entry]) -> list[Entry]:
    firsts: dict[Kind, Entry] = {}
    for each in entries:
        firsts.setdefault(each.kind, each)
    return list(firsts.values())


def leaders(entries: Sequence[Entry], room: int) -> list[Entry]:
    """The first of each kind, however far down it is, and the first of the rest; in order."""
    kept = list(dict.fromkeys([*first_of_each_kind(entries), *entries]))[:room]
    return [each for each in entries if each in kept]


def bases_of(entries: Iterable[Entry]) -> list[Basis]:
    found = {each.result.basis for each in entries}
    return [basis for basis in BASES if basis in found]
