"""A workload file's rows, read and checked, before any model has a say."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.workload.columns import Batch, Chosen, Field
from harness.workload.formats.detect import read_batches
from harness.workload.hash_ids import HashIdReader, HashIds
from harness.workload.numbers import LengthReader
from harness.workload.optional_columns import LimitReader
from harness.workload.prefixes import Rows
from harness.workload.prompts import Prompt, PromptReader
from harness.workload.row_times import ArrivalReader
from harness.workload.session_columns import SessionReader
from harness.workload.sessions import SessionLog
from harness.workload.workload import Lengths, Seconds
from splitserve.errors import BadInput

_NEEDED_THROUGHOUT = {Field.PROMPT, Field.PROMPT_TOKENS, Field.OUTPUT_TOKENS}


@dataclass(frozen=True, kw_only=True)
class Table:
    """It has `prompts` or `prompt_lens`."""

    unit: str
    places: Lengths  # each row's line or number in the file
    prompts: list[Prompt]
    references: list[str | None]
    prompt_lens: Lengths | None
    output_lens: Lengths | None
    output_limits: Lengths | None  # 0 for a row that has none
    times_s: Seconds | None
    hash_ids: HashIds | None
    sessions: SessionLog | None
    previous_turns: Rows | None = None  # the row that each continues, or NO_ROW
    notes: tuple[str, ...]

    def place(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"


def read_table(path: Path, chosen: Chosen) -> Table:
    prompts = PromptReader()
    limits = LimitReader()
    hash_ids = HashIdReader()
    sessions = SessionReader()
    lengths = {Field.PROMPT_TOKENS: LengthReader(), Field.OUTPUT_TOKENS: LengthReader()}
    places = []
    notes: list[str] = []
    first: Batch = {}
    for batch in read_batches(path, chosen, notes):
        if not first:
            first, arrivals = batch, ArrivalReader(batch)
            needed = _NEEDED_THROUGHOUT | ({Field.TIME} if not arrivals.takes_delays else set())
        some = next(iter(batch.values()))
        if changed := (first.keys() ^ batch.keys()) & needed:
            raise BadInput(f"{some.unit} {some.places[0]}: only some rows have {min(changed)}")
        places.append(np.array(some.places, np.int32))
        if Field.PROMPT in batch:
            prompts.add(batch)
        for field, reader in lengths.items():
            if field in batch:
                reader.add(batch[field])
        limits.add(batch, len(some.cells))
        hash_ids.add(batch.get(Field.HASH_IDS), len(some.cells))
        sessions.add(batch, len(some.cells))
        arrivals.add(batch, len(some.cells))
    times_s = arrivals.seconds(notes)
    if Field.SESSION in first and not prompts.prompts and hash_ids.hash_ids() is None:
        notes.append("Without 'hash_ids', a session's turns are taken to share no tokens.")
    table = Table(
        unit=some.unit,
        places=np.concatenate(places),
        prompts=prompts.prompts,
        references=prompts.references,
        prompt_lens=lengths[Field.PROMPT_TOKENS].lengths(),
        output_lens=lengths[Field.OUTPUT_TOKENS].lengths(),
        output_limits=limits.limits(),
        times_s=times_s,
        hash_ids=hash_ids.hash_ids(),
        sessions=sessions.log(times_s),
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
        raise BadInput(f"{table.place(-1)} is the sum of the rows above it: remove the total")
