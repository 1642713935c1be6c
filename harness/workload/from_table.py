"""A file's rows as a workload for one model: how long the answers are, and which requests fit."""

from dataclasses import replace

import numpy as np

from harness.models import PRESETS, weights_of
from harness.workload.context import Context
from harness.workload.conversations import as_turns
from harness.workload.histories import do_prompts_grow, repeated_turns, with_histories
from harness.workload.mlperf_sets import MLPERF_SETS
from harness.workload.prefixes import Prefixes, Rows
from harness.workload.sessions import sessions_of
from harness.workload.table import Table
from harness.workload.time_order import in_time_order
from harness.workload.workload import Lengths, Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

DEFAULT_MAX_OUTPUT_TOKENS = 256
# Another model's tokenizer and template count a prompt otherwise, but not by this much.
_FAR, _TEMPLATE_TOKENS, _FEW_ROWS = 1.5, 32, 0.05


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
    if table.sessions and table.has_only_new_tokens:
        prompt_lens = with_histories(table.sessions, prompt_lens, output_lens)
    rows = _usable_rows(table, prompt_lens, output_lens, context, notes)
    rows, arrivals_s = in_time_order(table, rows, notes)
    prefixes = _stated_prefixes(table, rows, prompt_lens, output_lens, notes)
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
    if why := _why_lengths_are_truer(table, tokens.prompt_lens):
        return of_lengths(name, replace(table, notes=(*table.notes, why)), spec, context)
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

    if by_turns and table.has_only_new_tokens:
        notes.append("Made-up tokens stand in for the texts, which lack the answers between them.")
        lengths = replace(table, prompt_lens=tokens.prompt_lens, output_lens=output_lens)
        return of_lengths(name, replace(lengths, notes=tuple(notes)), spec, context)
    room = output_lens if forced else limits
    rows = _usable_rows(table, tokens.prompt_lens, room, context, notes)
    rows, arrivals_s = in_time_order(table, rows, notes)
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


def _why_lengths_are_truer(table: Table, counted: Lengths) -> str | None:
    """A gateway that stores no text, or only its start, still logs the true lengths."""
    if (stated := table.prompt_lens) is None:
        return None
    is_far = stated > _FAR * counted + _TEMPLATE_TOKENS
    are_characters = stated == [len(p) if isinstance(p, str) else -1 for p in table.prompts]
    if (is_far & ~are_characters).mean() <= _FEW_ROWS:
        return None
    row = int(is_far.argmax())
    return (
        f"The file's lengths stand in for its prompts, {is_far.sum():,} of which are far shorter: "
        f"{table.place(row)} says {stated[row]:,} tokens and has {counted[row]:,}. "
        "--column prompt_tokens= sends the prompts."
    )


def _stated_prefixes(
    table: Table, rows: Rows, prompt_lens: Lengths, output_lens: Lengths, notes: list[str]
) -> Prefixes | None:
    if table.hash_ids:
        return table.hash_ids.prefixes(rows, prompt_lens, table.place, notes)
    if not (log := table.sessions):
        return None
    if table.has_only_new_tokens:
        notes.append(
            "Each turn is taken to give only its new tokens, and follows its session's earlier "
            "prompts and answers; --column prompt_tokens=NAME takes a column as whole prompts."
        )
    elif do_prompts_grow(log, prompt_lens):
        notes.append(
            "The lengths are taken as whole prompts, each of which repeats its session's last "
            "prompt and answer; --column new_tokens=NAME takes a column as each turn's new tokens."
        )
    else:
        notes.append(
            "The lengths are taken as whole prompts. They do not grow within a session, so they "
            "share no tokens; --column new_tokens=NAME takes a column as each turn's new tokens."
        )
        return None
    return repeated_turns(log, rows, prompt_lens[rows], output_lens[rows])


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
