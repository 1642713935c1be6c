"""The order in which a file's requests were sent, and their arrivals if it is a trace."""

import numpy as np

from harness.workload.prefixes import Rows
from harness.workload.table import Table
from harness.workload.workload import Seconds

# A few rows are strays if the gap that parts them from the rest is this many times the rest's span.
_STRAY_SPANS = 2
_MOST_STRAYS = 0.01
_FEWEST_IN_BODY = 10
_FEWEST_TIED, _LEAST_TIED_SHARE = 32, 0.1  # fewer ties are chance, and do no harm


def in_time_order(table: Table, rows: Rows, notes: list[str]) -> tuple[Rows, Seconds | None]:
    if table.times_s is None:
        if table.sessions:
            order = table.sessions.in_order()
            rows = order[np.isin(order, rows)]
        return rows, None
    rows = rows[np.argsort(table.times_s[rows], kind="stable")]
    rows = _without_strays(table, rows, notes)
    arrivals_s = table.times_s[rows] - table.times_s[rows[0]]
    if arrivals_s[-1] == 0:
        notes.append("All requests have the same time, so arrivals are Poisson.")
        return rows, None
    notes.append(
        "Requests arrive as in the trace, with its clock stretched to each rate; "
        "--column time= makes them Poisson."
    )
    return rows, _spread_ties(arrivals_s, notes)


def _without_strays(table: Table, rows: Rows, notes: list[str]) -> Rows:
    """One time such as 1970-01-01 would, at any mean rate, squeeze all others into one burst."""
    assert table.times_s is not None
    times = table.times_s[rows]
    most = max(1, int(_MOST_STRAYS * len(rows)))
    if len(rows) - 2 * most < _FEWEST_IN_BODY or not (span := times[-most - 1] - times[most]):
        return rows
    wide = np.flatnonzero(np.diff(times) > _STRAY_SPANS * span) + 1  # only near the two ends
    first, end = wide[wide <= most].max(initial=0), wide[wide > most].min(initial=len(rows))
    if len(strays := np.concatenate([rows[:first], rows[end:]])):
        notes.append(
            f"Left out {len(strays):,} of {len(rows):,} requests, whose time is far from all the "
            f"others'; the first is {table.place(int(strays.min()))}."
        )
    return rows[first:end]


def _spread_ties(arrivals_s: Seconds, notes: list[str]) -> Seconds:
    """Scatter requests that share a time over one tick of the trace's coarse clock."""
    times_s, counts = np.unique(arrivals_s, return_counts=True)
    is_tied = np.repeat(counts > 1, counts)
    if is_tied.sum() < max(_FEWEST_TIED, _LEAST_TIED_SHARE * len(is_tied)):
        return arrivals_s
    tick_s = float(np.diff(times_s).min())
    offsets_s = np.random.default_rng(0).uniform(0, tick_s, len(arrivals_s))
    spread_s = np.sort(arrivals_s + is_tied * offsets_s)
    notes.append(
        f"{is_tied.sum():,} of {len(is_tied):,} requests share their time with others, up to "
        f"{counts.max():,} at once. Each such burst is spread over one tick of the trace's clock, "
        f"{tick_s:.3g} s."
    )
    from_zero_s: Seconds = spread_s - spread_s[0]
    return from_zero_s
