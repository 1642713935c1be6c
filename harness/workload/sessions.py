"""A log's sessions: which request waits for which answer, and for how long."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.workload.prefixes import NO_SEGMENT, Ints, Prefixes, Rows
from harness.workload.workload import Lengths, Seconds, Sessions

# An answer ends before its session's next request comes, so the quickest turns show the pace of the
# service that was logged. They cannot where every pause is long, as with people, hence the bound.
_QUICKEST_SHARE = 0.05
_SLOWEST_TOKEN_S = 0.05
_CLOCK_TICK_S = 1


@dataclass(frozen=True, kw_only=True)
class SessionLog:
    """What a file says of its sessions. Every array has one entry a row, and NaN for no value."""

    ids: Ints
    threads: Ints  # the agent's own, or one of its sub-agents'
    starts_s: Seconds  # on any clock that is the same throughout a session
    durations_s: Seconds
    pauses_s: Seconds
    shared_tokens: Lengths | None

    def in_order(self) -> Rows:
        """All rows, with each session's in the order in which they were sent."""
        if np.isnan(self.starts_s).any():
            return np.arange(len(self.ids))
        return np.lexsort((self.starts_s, self.ids))


def sessions_of(
    log: SessionLog | None,
    rows: Rows,
    prompt_lens: Lengths,
    output_lens: Lengths,
    prefixes: Prefixes | None,
    notes: list[str],
) -> Sessions | None:
    """The sessions of these rows, whose lengths are given. None if no pause is known."""
    if log is None:
        return None
    ids = in_order_of_appearance(log.ids[rows])
    follows, is_fork = _follows(ids, log.threads[rows])
    is_later = follows != np.arange(len(rows))
    gaps_s = log.starts_s[rows] - log.starts_s[rows][follows]
    left_s = gaps_s - log.durations_s[rows][follows]
    if 2 * (left_s[is_later] < -_CLOCK_TICK_S).sum() > is_later.sum():
        notes.append("The durations are not used: most are longer than the time to the next turn.")
        left_s[:] = np.nan
    # A pause that a sub-agent's first turn states is not from its parent's answer.
    stated_s = np.where(is_fork & (gaps_s > 0), np.nan, log.pauses_s[rows])
    pauses_s = np.where(np.isnan(stated_s), left_s, stated_s)
    if (is_estimated := is_later & np.isnan(pauses_s) & (gaps_s > 0)).any():
        gaps_s, answer_lens = gaps_s[is_estimated], output_lens[follows[is_estimated]]
        token_s = min(float(np.quantile(gaps_s / answer_lens, _QUICKEST_SHARE)), _SLOWEST_TOKEN_S)
        pauses_s[is_estimated] = gaps_s - token_s * answer_lens
        notes.append(
            f"{is_estimated.sum():,} pauses are the time between two turns, less "
            f"{1000 * token_s:.0f} ms for each token of the answer; --column duration=NAME or "
            "--column delay=NAME gives the true ones."
        )
    if np.isnan(pauses_s[is_later]).all():
        return None
    pauses_s = np.where(is_later, np.nan_to_num(pauses_s).clip(0), 0)
    sub_agents = f", and {is_fork.sum():,} of sub-agents" if is_fork.any() else ""
    notes.append(
        f"Sessions: {ids.max() + 1:,}{sub_agents}. A turn waits for the last answer and then for "
        f"its pause, whose median is {np.median(pauses_s[is_later]):,.1f} s; --column session= "
        "makes the requests independent."
    )
    stated = log.shared_tokens
    shared = _common_heads(ids, prefixes) if stated is None else stated[rows]
    return Sessions(
        ids=ids, follows=follows, pauses_s=pauses_s, shared_tokens=np.minimum(shared, prompt_lens)
    )


def in_order_of_appearance(ids: Ints) -> Ints:
    _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts)).astype(np.int32)[inverse]


def previous_in_group(ids: Ints) -> Ints:
    """For each row, the last one before it that has its id, or itself."""
    order = np.argsort(ids, kind="stable")
    previous = np.arange(len(ids), dtype=np.int32)
    is_later = np.diff(ids[order]) == 0
    previous[order[1:][is_later]] = order[:-1][is_later]
    return previous


def _follows(ids: Ints, threads: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """Also which rows start a sub-agent, and so follow the last turn of the first thread."""
    follows = previous_in_group(threads)
    is_main = threads == threads[np.unique(ids, return_index=True)[1]][ids]
    is_fork = ~is_main & (follows == np.arange(len(ids)))
    order = np.argsort(ids, kind="stable")
    last_main = order[np.maximum.accumulate(np.arange(len(ids)) * is_main[order])]
    follows[order[is_fork[order]]] = last_main[is_fork[order]]
    return follows, is_fork


def _common_heads(ids: Ints, prefixes: Prefixes | None) -> Lengths:
    """How much each request has of the tokens with which most sessions begin."""
    if prefixes is None:
        return np.zeros_like(ids)
    _, firsts = np.unique(ids, return_index=True)
    segments = prefixes.chains(firsts, np.zeros_like(firsts)).ids
    is_common = np.bincount(segments, minlength=len(prefixes.ends)) > max(1, len(firsts) / 2)
    # Each segment points at its nearest common ancestor. NO_SEGMENT indexes the added entry.
    heads = np.append(np.where(is_common, np.arange(len(is_common)), prefixes.parents), NO_SEGMENT)
    while (heads != heads[heads]).any():
        heads = heads[heads]
    lens: Lengths = np.append(prefixes.ends, np.int32(0))[heads[prefixes.last_segments]]
    return lens
