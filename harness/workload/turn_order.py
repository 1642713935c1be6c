"""The order of the turns of conversations that have no times."""

import numpy as np

from harness.workload.prefixes import Ints, Rows

USUAL_USERS = 256


def interleave(num_turns: Ints, num_users: int, rng: np.random.Generator) -> Rows:
    """An order for the turns, which are listed conversation by conversation.

    Conversations start one after another in random order, and about `num_users` are open at once.
    So about that many requests come between two turns of one conversation.
    """
    firsts = np.cumsum(num_turns) - num_turns
    # The unit of time is the gap between two conversations' starts.
    mean_pause = min(num_users, len(num_turns)) / num_turns.mean()
    paused = np.cumsum(mean_pause * rng.uniform(0.5, 1.5, num_turns.sum()))
    starts = rng.permutation(len(num_turns))
    return np.argsort(paused + np.repeat(starts - paused[firsts], num_turns), kind="stable")
