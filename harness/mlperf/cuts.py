"""Finds out whether a server cuts prompts in silence, by the `prompt_tokens` that it reports."""

import secrets

from harness.mlperf.answer import Answer
from harness.mlperf.endpoint import Endpoint, ask

# A tokenizer adds or merges a few tokens at a prompt's ends.
_SLACK_TOKENS = 16
_NONCE_LENGTH = 8


def whole_prompt_tokens(answer: Answer, num_sent: int) -> int:
    """The server's count, with the cached tokens if it reports those beside it, not within it."""
    counted, cached = answer.num_prompt_tokens, answer.num_cached_tokens or 0
    is_beside = counted < num_sent - _SLACK_TOKENS <= counted + cached <= num_sent + _SLACK_TOKENS
    return counted + cached if is_beside else counted


def cut_in_answer(answer: Answer, num_sent: int) -> str | None:
    """For a server that counts token ids as they were sent. Returns what to tell the user."""
    counted = whole_prompt_tokens(answer, num_sent)
    return _describe(num_sent, counted) if 0 < counted < num_sent - _SLACK_TOKENS else None


async def cut_by_probe(
    endpoint: Endpoint, prompt: list[int] | str, num_sent: int, timeout_s: float
) -> str | None:
    """For text, which the server counts with its own tokenizer and chat template.

    Whatever those are, a whole prompt has as many tokens as its two halves.
    """

    async def count(part: list[int] | str) -> int:
        # A new start each time, since some servers leave cached tokens out of the count.
        digits = [secrets.randbelow(10) for _ in range(_NONCE_LENGTH)]
        fresh = (
            "".join(map(str, digits)) + part
            if isinstance(part, str)
            else [100 + digit for digit in digits] + part
        )
        return (await ask(endpoint, fresh, timeout_s=timeout_s)).num_prompt_tokens

    if num_sent <= 2 * _SLACK_TOKENS:
        return None
    rest = prompt[_NONCE_LENGTH:]
    middle = len(rest) // 2
    whole, template = await count(rest), await count(rest[:0])
    if whole <= template:  # the count is a constant, so it can only be held against ours
        return _describe(num_sent, whole) if 0 < whole < num_sent / 2 else None
    halves = await count(rest[:middle]) + await count(rest[middle:]) - template
    return _describe(num_sent, whole) if whole < halves - _SLACK_TOKENS else None


def _describe(num_sent: int, num_counted: int) -> str:
    return (
        f"the server cuts prompts: {num_sent:,} tokens were sent, and it counted {num_counted:,}; "
        "raise its context length, or use shorter prompts"
    )
