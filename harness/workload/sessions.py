"""A log's sessions: which request waits for which answer, and for how long."""

from dataclasses import dataclass

import numpy as np

from harness.workload.prefixes import NO_SEGMENT, Ints, Prefixes, Rows
from harness.workload.workload import Lengths, Seconds, Sessions

# An answer ends before its session's next request comes, so the quickest turns show the pace of the
# service that was logged. They cannot where every pause is long, as with people, hence the bound.
_QUICKEST_SHARE = 0.05
_SLOWEST_TOKEN_S = 0.05


@dataclass(frozen=True, kw_only=True)
class SessionLog:
    """What a file says of its sessions. Every array has one entry a row, and NaN for no value."""

    ids: Ints
    starts_s: Seconds  # on any clock that is the same throughout a session
    durations_s: Seconds
    pauses_s: Seconds
    shared_tokens: Lengths | None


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
    follows = previous_in_group(ids)
    is_later = follows != np.arange(len(rows))
    gaps_s = log.starts_s[rows] - log.starts_s[rows][follows]
    pauses_s = log.pauses_s[rows]
    pauses_s = np.where(np.isnan(pauses_s), gaps_s - log.durations_s[rows][follows], pauses_s)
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
    notes.append(
        f"The requests are the turns of {ids.max() + 1:,} sessions, with a median pause of "
        f"{np.median(pauses_s[is_later]):.3g} s after an answer; --column session= ignores that."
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
