"""A workload file's rows, read and checked, before any model has a say."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.workload.columns import Batch, Chosen, Field, plain_name
from harness.workload.formats.detect import read_batches
from harness.workload.hash_ids import HashIdReader, HashIds
from harness.workload.histories import do_prompts_grow
from harness.workload.numbers import LengthReader
from harness.workload.optional_columns import LimitReader
from harness.workload.prefixes import Rows
from harness.workload.prompt_lengths import PromptLengthReader
from harness.workload.prompts import Prompt, PromptReader
from harness.workload.row_times import ArrivalReader
from harness.workload.session_columns import SessionReader
from harness.workload.sessions import SessionLog
from harness.workload.workload import Lengths, Seconds
from splitserve.errors import BadInput

_REQUESTS = (Field.PROMPT, Field.PROMPT_TOKENS)
# Under these names, AIPerf sends a turn after its session's earlier prompts and answers.
_AIPERFS = ("inputlength", "text", "textinput")


@dataclass(frozen=True, kw_only=True)
class Table:
    """It has `prompts`, `prompt_lens` or both."""

    units: list[tuple[int, str]]  # from which row on `places` count what, as in "a.jsonl line"
    places: Lengths  # each row's line or number in the file
    prompts: list[Prompt]
    references: list[str | None]
    prompt_lens: Lengths | None
    output_lens: Lengths | None
    output_limits: Lengths | None  # 0 for a row that has none
    times_s: Seconds | None
    hash_ids: HashIds | None
    sessions: SessionLog | None
    has_only_new_tokens: bool  # a row leaves out the earlier turns of its session
    previous_turns: Rows | None = None  # the row that each continues, or NO_ROW
    notes: tuple[str, ...]

    def place(self, row: int) -> str:
        return f"{max(each for each in self.units if each[0] <= row)[1]} {self.places[row]}"


def read_table(path: Path, chosen: Chosen) -> Table:
    says_new_tokens = bool(chosen.get(Field.NEW_TOKENS))
    chosen = {Field.PROMPT_TOKENS if f is Field.NEW_TOKENS else f: v for f, v in chosen.items()}
    prompts = PromptReader()
    prompt_lens = PromptLengthReader(is_chosen=Field.PROMPT_TOKENS in chosen)
    output_lens = LengthReader()
    limits, hash_ids, sessions = LimitReader(), HashIdReader(), SessionReader()
    places, units, num_rows = [], [], 0
    notes: list[str] = []
    first: Batch = {}
    # Either the prompts or their lengths will do, so the first fault is kept until both have one.
    faults: dict[Field, BadInput] = {}
    for batch in read_batches(path, chosen, notes):
        if not first:
            first, arrivals = batch, ArrivalReader(batch)
            needed = {Field.OUTPUT_TOKENS, *([] if arrivals.takes_delays else [Field.TIME])}
        some = next(iter(batch.values()))
        size, where = len(some.cells), f"{some.unit} {some.places[0]}"
        if changed := (first.keys() ^ batch.keys()) & needed:
            raise BadInput(f"{where}: only some rows have {min(changed)}")
        for field in (field for field in _REQUESTS if field in first and field not in faults):
            try:
                if field not in batch:
                    raise BadInput(f"{where}: only some rows have {field}")
                prompts.add(batch) if field is Field.PROMPT else prompt_lens.add(batch[field])
            except BadInput as error:
                if faults or chosen.get(field) or not first.keys() >= {*_REQUESTS}:
                    raise
                faults[field] = error
        if Field.OUTPUT_TOKENS in batch:
            output_lens.add(batch[Field.OUTPUT_TOKENS])
        limits.add(batch, size)
        hash_ids.add(batch.get(Field.HASH_IDS), size)
        sessions.add(batch, size)
        arrivals.add(batch, size)
        places.append(np.array(some.places, np.int32))
        units.append((num_rows, some.unit))
        num_rows += size
    if Field.PROMPT in faults:
        notes.append(f"The file's lengths stand in for its prompts: {faults[Field.PROMPT]}.")
    has_prompts, has_lens = (field in first and field not in faults for field in _REQUESTS)
    lens = prompt_lens.lengths(notes) if has_lens else None
    times_s = arrivals.seconds(notes)
    log = sessions.log(
        times_s, arrivals.durations_s(times_s), prompt_lens.cache_reads() if has_lens else None
    )
    if lens is not None and not (has_prompts or log or hash_ids.hash_ids()):
        notes += prompt_lens.unused_reads(lens)
    name = plain_name(first[Field.PROMPT if has_prompts else Field.PROMPT_TOKENS].name)
    is_aiperfs = (
        name in _AIPERFS and not chosen.get(Field.PROMPT_TOKENS) and not hash_ids.hash_ids()
    )
    table = Table(
        units=units,
        places=np.concatenate(places),
        prompts=prompts.prompts if has_prompts else [],
        references=prompts.references if has_prompts else [],
        prompt_lens=lens,
        output_lens=output_lens.lengths(),
        output_limits=limits.limits(),
        times_s=times_s,
        hash_ids=hash_ids.hash_ids(),
        sessions=log,
        has_only_new_tokens=log is not None
        and (says_new_tokens or (is_aiperfs and (lens is None or not do_prompts_grow(log, lens)))),
        notes=tuple(notes),
    )
    _refuse_a_total(table)
    return table


def _refuse_a_total(table: Table) -> None:
    columns = [each for each in (table.prompt_lens, table.output_lens) if each is not None]
    if (
        len(table.places) > 3
        and len(columns) == 2
        and all(0 < c[-1] == c[:-1].sum() for c in columns)
    ):
        last = table.place(len(table.places) - 1)
        raise BadInput(f"{last} is the sum of the rows above it: remove the total")
