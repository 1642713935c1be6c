"""What real prompts share: their common tokens, and the answers that later turns repeat."""

import numpy as np

from harness.workload.common_prefixes import common_prefixes
from harness.workload.prefixes import NO_ROW, Prefixes, Rows, prefix_tree
from harness.workload.table import Table
from harness.workload.tokenized import Tokenized, stand_in_tokens
from harness.workload.workload import Lengths

_FEWEST_SHARED = 16  # tokens; the usual engines cache no smaller block


def real_prefixes(
    table: Table, tokens: Tokenized, rows: Rows, output_lens: Lengths
) -> Prefixes | None:
    """Of these rows of the table, in this order."""
    prompts = [
        tokens.prompts[row] if tokens.prompts else stand_in_tokens(table.prompts[row])
        for row in rows
    ]
    lens = np.array([len(prompt) for prompt in prompts], np.int32)
    sources, shared = common_prefixes(np.concatenate(prompts), np.cumsum(lens) - lens, lens)
    if table.previous_turns is None:
        shared[shared < _FEWEST_SHARED] = 0
        return prefix_tree(sources, shared, is_stated=False)

    new_rows = np.full(len(table.prompts) + 1, NO_ROW)  # the last is for NO_ROW itself
    new_rows[rows] = np.arange(len(rows))
    # A template that rewrites the history, as some do with reasoning, parts from the last prompt.
    continues = (sources == new_rows[table.previous_turns[rows]]) & (shared == lens[sources])
    before, firsts = np.unique(sources[continues], return_index=True)  # a fork has another answer
    turns = np.flatnonzero(continues)[firsts]
    prompt_lens = tokens.prompt_lens[rows]
    answer_lens = np.minimum(output_lens, tokens.reference_lens)[rows]
    with_answers = shared.copy()
    with_answers[turns] = np.minimum(prompt_lens[before] + answer_lens[before], lens[turns])
    # The model's own answer takes the place of the file's, so no other row has a part of it.
    while (inside := (shared > 0) & (with_answers <= with_answers[sources])).any():
        with_answers[inside], sources[inside] = shared[sources[inside]], sources[sources[inside]]
        shared[inside] = with_answers[inside]
    return prefix_tree(sources, with_answers, is_stated=True)
