"""Conversations as turns: each is a request whose prompt holds the turns before it."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from harness.workload.arrivals import USUAL_USERS, interleave
from harness.workload.limits import MAX_CHARACTERS, MAX_PROMPTS
from harness.workload.prefixes import NO_ROW
from harness.workload.prompts import Chat, Prompt, plain_text
from harness.workload.table import Table

_TEMPLATE_CHARACTERS = 20  # about what a chat template puts around a message


class _Answer(NamedTuple):
    """An assistant's message inside a row's prompt."""

    position: int
    asked_in: int  # the row whose prompt is the messages before it, or NO_ROW


class _Turn(NamedTuple):
    row: int
    prompt: Prompt
    reference: str | None
    previous: int  # among the turns, or NO_ROW


def as_turns(table: Table, seed: int) -> Table:
    """Split transcripts into their turns, and link each turn to the one before.

    A transcript is a row that ends with an answer. A row with a time or a length of its own is one
    request as it was logged, whose earlier turns are other rows or were not logged.
    """
    answers = list(_answers(table.prompts))
    if not any(answers):
        return table
    is_log = any(
        column is not None for column in (table.times_s, table.output_lens, table.output_limits)
    ) or (table.sessions is not None and not np.isnan(table.sessions.pauses_s).all())
    references = list(table.references)
    previous = np.full(len(answers), NO_ROW)
    to_add: list[list[int]] = []  # for each row, the answers whose turns are no rows yet
    for row, (chat, found) in enumerate(zip(table.prompts, answers, strict=True)):
        asked = [each for each in found if each.asked_in != NO_ROW]
        if asked and isinstance(chat, list):
            previous[row] = before = asked[-1].asked_in
            references[before] = references[before] or chat[asked[-1].position]["content"] or None
        is_transcript = not is_log and table.references[row] is not None
        known = asked[-1].position if asked else 0
        to_add.append([at for at, _ in found if is_transcript and at > known])
    if not any(to_add) and (previous == NO_ROW).all():
        return table
    table = dataclasses.replace(table, references=references, previous_turns=previous)
    return table if is_log else _interleaved(table, to_add, np.random.default_rng(seed))


def _answers(prompts: list[Prompt]) -> Iterator[list[_Answer]]:
    histories: dict[tuple[int, str, str], int] = {}  # a number for each way to begin a chat
    paths = []
    for chat in prompts:
        path = [-1]
        for message in chat if isinstance(chat, list) else ():
            key = path[-1], message["role"], message["content"]
            path.append(histories.setdefault(key, len(histories)))
        paths.append(path)
    row_of = {path[-1]: row for row, path in reversed(list(enumerate(paths)))}
    for chat, path in zip(prompts, paths, strict=True):
        roles = [message["role"] for message in chat] if isinstance(chat, list) else []
        yield [
            _Answer(index, row_of.get(path[index], NO_ROW))
            for index in range(1, len(roles))
            if roles[index] == "assistant" and roles[index - 1] in ("user", "tool")
        ]


def _interleaved(table: Table, to_add: list[list[int]], rng: np.random.Generator) -> Table:
    conversations = _conversations(table)
    is_mixed = any(max(rows) - min(rows) >= len(rows) for rows in conversations)
    if is_mixed and not any(to_add):
        return table  # a log without times, in the order in which its requests came
    notes = list(table.notes)
    kept = _within_limits(table, conversations, to_add, rng)
    if not kept:
        note = "Each row is one request: as turns, the text would pass the limit on prompts."
        return dataclasses.replace(table, previous_turns=None, notes=(*notes, note))
    if len(kept) < len(conversations):
        notes.append(
            f"With all their turns, {len(conversations) - len(kept):,} of {len(conversations):,} "
            "conversations would pass the limits on prompts, and are left out."
        )
    turns: list[_Turn] = []
    ends = []
    for rows in kept:
        _add_turns(table, rows, to_add, turns)
        ends.append(len(turns))
    order = interleave(np.diff(ends, prepend=0).astype(np.int32), USUAL_USERS, rng)
    notes.append(
        f"{len(kept):,} conversations are sent as {len(turns):,} turns, mixed as if "
        f"{min(len(kept), USUAL_USERS):,} users talked at once; --column session= sends each row "
        "as one request."
    )
    turns = [turns[index] for index in order]
    new_rows = np.append(np.argsort(order), NO_ROW)  # which NO_ROW indexes
    return dataclasses.replace(
        table,
        places=table.places[[turn.row for turn in turns]],
        prompts=[turn.prompt for turn in turns],
        references=[turn.reference for turn in turns],
        sessions=None,
        prompt_lens=None,
        units=table.units[:1],
        previous_turns=new_rows[[turn.previous for turn in turns]],
        notes=tuple(notes),
    )


def _conversations(table: Table) -> list[list[int]]:
    """The rows of each conversation, each after the row that it continues."""
    assert table.previous_turns is not None
    depths = [len(prompt) if isinstance(prompt, list) else 0 for prompt in table.prompts]
    rows_of: dict[int, list[int]] = {}
    for row in sorted(range(len(depths)), key=depths.__getitem__):
        rows_of[row] = rows_of.get(int(table.previous_turns[row]), [])
        rows_of[row].append(row)
    return [rows for row, rows in sorted(rows_of.items()) if rows[0] == row]


def _within_limits(
    table: Table, conversations: list[list[int]], to_add: list[list[int]], rng: np.random.Generator
) -> list[list[int]]:
    """All conversations, or a fair draw. Each turn's history is tokenized anew."""
    if not any(to_add):
        return conversations
    kept, num_prompts, num_characters = [], 0, 0
    for index in rng.permutation(len(conversations)):
        rows = conversations[index]
        prompts = sum(len(to_add[row]) + 1 for row in rows)
        characters = sum(_characters(table.prompts[row], to_add[row]) for row in rows)
        if num_prompts + prompts <= MAX_PROMPTS and num_characters + characters <= MAX_CHARACTERS:
            kept.append(index)
            num_prompts, num_characters = num_prompts + prompts, num_characters + characters
    return [conversations[index] for index in sorted(kept)]


def _characters(prompt: Prompt, answers: list[int]) -> int:
    if not isinstance(prompt, list):
        return len(prompt)
    before = np.cumsum([0, *(len(plain_text([each])) + _TEMPLATE_CHARACTERS for each in prompt)])
    return int(before[[*answers, -1]].sum())


def _add_turns(table: Table, rows: list[int], to_add: list[list[int]], turns: list[_Turn]) -> None:
    assert table.previous_turns is not None
    turn_of: dict[int, int] = {}
    for row in rows:
        prompt = table.prompts[row]
        chat: Chat = prompt if isinstance(prompt, list) else []
        previous = turn_of.get(int(table.previous_turns[row]), NO_ROW)
        for index in to_add[row]:
            turns.append(_Turn(row, chat[:index], chat[index]["content"] or None, previous))
            previous = len(turns) - 1
        turn_of[row] = len(turns)
        turns.append(_Turn(row, prompt, table.references[row], previous))
