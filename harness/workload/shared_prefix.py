"""`--shared-prefix N`: made-up prompts that all begin with the same N tokens."""

import dataclasses

import numpy as np

from harness.workload.prefixes import NO_SEGMENT, Prefixes
from harness.workload.workload import Workload
from splitserve.errors import BadInput


def with_shared_prefix(workload: Workload, num_tokens: int, seed: int) -> Workload:
    """The prefix is part of each prompt's length. A prompt that is no longer shares nothing."""
    flag = f"--shared-prefix {num_tokens}"
    if workload.prompts is not None:
        raise BadInput(
            f"{flag} is for made-up prompts, and {workload.name} has real ones, whose common "
            "tokens are found by themselves: leave it out, or give lengths such as "
            f"--workload {num_tokens + 200}:200"
        )
    if workload.states_sharing:
        raise BadInput(f"{flag}: {workload.name} says itself what its prompts share; leave it out")
    is_longer = workload.prompt_lens > num_tokens
    if not is_longer.any():
        raise BadInput(
            f"{flag} is part of each prompt, and the longest of {workload.name} has "
            f"{workload.prompt_lens.max():,} tokens: give a shorter prefix, or longer prompts"
        )
    notes = workload.notes
    if num_short := int((~is_longer).sum()):
        notes += (
            f"{num_short:,} of {len(workload):,} prompts are no longer than {flag}, "
            "and share nothing.",
        )
    # A run will keep the rows' order, so here is the fair draw that it would otherwise make.
    is_ordered = workload.arrivals_s is not None or workload.sessions is not None
    rows = slice(None) if is_ordered else np.random.RandomState(seed).permutation(len(workload))
    limits = workload.output_limits
    if sessions := workload.sessions:
        sessions = dataclasses.replace(sessions, shared_tokens=is_longer * np.int32(num_tokens))
    return dataclasses.replace(
        workload,
        prompt_lens=workload.prompt_lens[rows],
        output_lens=workload.output_lens[rows],
        output_limits=None if limits is None else limits[rows],
        prefixes=Prefixes(
            parents=np.array([NO_SEGMENT], np.int32),
            ends=np.array([num_tokens], np.int32),
            last_segments=np.where(is_longer[rows], 0, NO_SEGMENT).astype(np.int32),
            is_stated=True,
            lasting_len=num_tokens,
        ),
        sessions=sessions,
        notes=notes,
    )
