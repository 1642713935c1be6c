"""A file's rows as a workload for one model: how long the answers are, and which requests fit."""

import numpy as np

from harness.models import PRESETS, weights_of
from harness.workload.context import Context
from harness.workload.conversations import as_turns
from harness.workload.mlperf_sets import MLPERF_SETS
from harness.workload.prefixes import Rows
from harness.workload.sessions import sessions_of
from harness.workload.table import Table
from harness.workload.workload import Lengths, Seconds, Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

DEFAULT_MAX_OUTPUT_TOKENS = 256
# A few rows are strays if the gap that parts them from the rest is this many times the rest's span.
_STRAY_SPANS = 2
_MOST_STRAYS = 0.01
_FEWEST_IN_BODY = 10
_FEWEST_TIED, _LEAST_TIED_SHARE = 32, 0.1  # fewer ties are chance, and do no harm


def of_lengths(name: str, table: Table, spec: Spec, context: Context) -> Workload:
    assert table.prompt_lens is not None
    prompt_lens, output_lens = table.prompt_lens, table.output_lens
    notes = list(table.notes)
    if output_lens is None:
        own = table.output_limits
        if not spec.max_output_tokens and (own is None or not own.all()):
            raise BadInput(
                "it has no column of answer lengths: name one with --column output_tokens=NAME, "
                "or give all answers one length with --max-output-tokens"
            )
        output_lens = _limits(table, spec, spec.max_output_tokens or 0, notes)
    output_lens = _capped(output_lens, spec.max_output_tokens, notes)
    notes += [
        f"These look like the prompts of MLPerf's {data.name}. Its reference answers are shorter "
        f"than the model's own, which --workload {data.name} has."
        for data in MLPERF_SETS.values()
        if data.matches(prompt_lens)
    ]
    rows = _usable_rows(table, prompt_lens, output_lens, context, notes)
    rows, arrivals_s = _in_time_order(table, rows, notes)
    hash_ids = table.hash_ids
    prefixes = hash_ids.prefixes(rows, prompt_lens, table.place, notes) if hash_ids else None
    sessions = sessions_of(
        table.sessions, rows, prompt_lens[rows], output_lens[rows], prefixes, notes
    )
    return Workload(
        name=name,
        prefixes=prefixes,
        sessions=sessions,
        prompt_lens=prompt_lens[rows],
        output_lens=output_lens[rows],
        max_output_tokens=int(output_lens[rows].max()),
        longest_request=int((prompt_lens + output_lens)[rows].max()),
        arrivals_s=arrivals_s,
        notes=tuple(notes),
    )


def of_prompts(name: str, table: Table, spec: Spec, context: Context, by_turns: bool) -> Workload:
    from harness.workload.real_prefixes import real_prefixes
    from harness.workload.tokenized import tokenize

    has_references = any(table.references)  # of its own: a later turn shows an answer too
    table = as_turns(table, spec.seed) if by_turns else table
    tokens = tokenize(table, spec, context)
    notes = [*table.notes, *tokens.notes]
    preset = PRESETS.get(spec.model)
    usual_cap = preset.max_output_tokens if preset else DEFAULT_MAX_OUTPUT_TOKENS
    cap = spec.max_output_tokens or usual_cap
    data = MLPERF_SETS[preset.workload] if preset else None
    given_as_ids = all(isinstance(prompt, np.ndarray) for prompt in table.prompts)
    is_mlperf = data is not None and given_as_ids and data.matches(tokens.prompt_lens)
    forced = spec.ignore_eos or tokens.prompts is None

    has_own_limits = table.output_limits is not None and table.output_lens is None
    limits = _limits(table, spec, cap, notes if has_own_limits else [])

    if table.output_lens is not None:
        output_lens = _capped(table.output_lens, spec.max_output_tokens, notes)
        cap = int(output_lens.max())
        limits = np.full_like(limits, cap)
        # Answers that are to be scored must be left to end by themselves.
        forced = forced or not has_references
    elif spec.ignore_eos:
        output_lens = limits
    elif data and is_mlperf:
        output_lens = np.minimum(data.output_lens(weights_of(spec)), cap)
        notes.append(data.answers_note(weights_of(spec)))
    else:
        known = tokens.reference_lens > 0
        output_lens = np.where(known, np.minimum(tokens.reference_lens + 1, limits), limits)  # EOS
        guess = "its reference, up to its limit" if known.any() else "its limit"
        size = "" if has_own_limits else f" of {cap:,} tokens"
        notes.append(f"Predictions take each answer to be as long as {guess}{size}.")

    room = output_lens if forced else limits
    rows = _usable_rows(table, tokens.prompt_lens, room, context, notes)
    rows, arrivals_s = _in_time_order(table, rows, notes)
    is_whole = len(rows) == len(table.prompts) and table.times_s is None
    scorable = tokens.prompts is not None and has_references
    prefixes = real_prefixes(table, tokens, rows, output_lens)
    prompt_lens, output_lens = tokens.prompt_lens[rows], np.maximum(output_lens[rows], 1)
    sessions = sessions_of(table.sessions, rows, prompt_lens, output_lens, prefixes, notes)
    return Workload(
        name=name,
        prompt_lens=prompt_lens,
        output_lens=output_lens,
        max_output_tokens=int(room[rows].max()),
        longest_request=int((tokens.prompt_lens + room)[rows].max()),
        ignore_eos=forced,
        output_limits=limits[rows] if has_own_limits else None,
        prompts=[tokens.prompts[row] for row in rows] if tokens.prompts else None,
        references=[table.references[row] for row in rows] if scorable else None,
        arrivals_s=arrivals_s,
        prefixes=prefixes,
        sessions=sessions,
        official=is_mlperf and is_whole and bool((limits == usual_cap).all()) and not forced,
        notes=tuple(notes),
    )


def _limits(table: Table, spec: Spec, usual: int, notes: list[str]) -> Lengths:
    """Each row's own limit on its answer, or else `usual`."""
    own = np.zeros_like(table.places) if table.output_limits is None else table.output_limits
    return _capped(np.where(own, own, np.int32(usual)), spec.max_output_tokens, notes)


def _capped(output_lens: Lengths, cap: int | None, notes: list[str]) -> Lengths:
    if cap is None or output_lens.max() <= cap:
        return output_lens
    num_cut = int((output_lens > cap).sum())
    notes.append(
        f"--max-output-tokens cuts {num_cut:,} of {len(output_lens):,} answers to {cap:,}."
    )
    return np.minimum(output_lens, cap)


def _usable_rows(
    table: Table, prompt_lens: Lengths, room: Lengths, context: Context, notes: list[str]
) -> Rows:
    """What cannot be sent to this model is counted and left out, and never cut to fit."""
    empty = (prompt_lens == 0) | (room == 0)
    too_long = ~empty & (prompt_lens + room > context.num_tokens)
    if (empty | too_long).all():
        if too_long.any():
            row = int(np.flatnonzero(too_long)[(prompt_lens + room)[too_long].argmin()])
            what = f"no request fits: the shortest, {table.place(row)},"
            context.check(what, int(prompt_lens[row]), int(room[row]))
        raise BadInput("every request has a prompt or an answer of no tokens")
    reasons = ("have no prompt or no answer", empty), (f"exceed {context.described}", too_long)
    for reason, left_out in reasons:
        if count := int(left_out.sum()):
            notes.append(
                f"Left out {count:,} of {len(room):,} requests ({count / len(room):.1%}), "
                f"which {reason}; the first is {table.place(int(left_out.argmax()))}."
            )
    return np.flatnonzero(~empty & ~too_long)


def _in_time_order(table: Table, rows: Rows, notes: list[str]) -> tuple[Rows, Seconds | None]:
    if table.times_s is None:
        if (log := table.sessions) and not np.isnan(log.starts_s).any():
            rows = rows[np.lexsort((log.starts_s[rows], log.ids[rows]))]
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
