"""What a session's turns repeat of one another, where a file gives only their lengths."""

import numpy as np

from harness.workload.context import MAX_TOKENS
from harness.workload.prefixes import Prefixes, Rows, prefix_tree
from harness.workload.sessions import SessionLog, previous_in_group
from harness.workload.workload import Lengths

# Whole prompts grow from turn to turn, but for a few that were shortened. Of new tokens, or of
# requests that have nothing to do with each other, at most about half do.
_MOST_TURNS = 0.75


def do_prompts_grow(log: SessionLog, prompt_lens: Lengths) -> bool:
    order = log.in_order()
    before, lens = previous_in_group(log.threads[order]), prompt_lens[order]
    return bool((lens > lens[before]).sum() >= _MOST_TURNS * (before != np.arange(len(lens))).sum())


def with_histories(log: SessionLog, new_lens: Lengths, output_lens: Lengths) -> Lengths:
    """Whole prompts: each turn's new tokens, after all prompts and answers before it."""
    order = log.in_order()
    order = order[np.argsort(log.threads[order], kind="stable")]
    added = (new_lens + output_lens)[order].astype(np.int64)
    before = np.cumsum(added) - added
    is_first = np.diff(log.threads[order], prepend=-1) != 0
    before -= np.maximum.accumulate(before * is_first)
    lens = np.empty_like(new_lens)
    lens[order] = np.minimum(before + new_lens[order], MAX_TOKENS)
    return lens


def repeated_turns(
    log: SessionLog, rows: Rows, prompt_lens: Lengths, output_lens: Lengths
) -> Prefixes | None:
    """Of these rows, whose lengths are given. A turn has the last prompt and answer if they fit."""
    before = previous_in_group(log.threads[rows])
    asked, answered = prompt_lens[before], (prompt_lens + output_lens)[before]
    shared = np.select([prompt_lens > answered, prompt_lens > asked], [answered, asked], 0)
    return prefix_tree(before.astype(np.intp), shared.astype(np.int32), is_stated=True)
