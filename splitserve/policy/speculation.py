"""How many tokens a step of multi-token prediction yields. Pure, and compiled by the simulator."""

import math


def step_gain(num_steps_before: int, tokens_per_step: float) -> int:
    """Whole tokens for every decode of a worker's step, so that steps average `tokens_per_step`."""
    gained_before = math.floor(num_steps_before * tokens_per_step)
    return math.floor((num_steps_before + 1) * tokens_per_step) - gained_before
