"""Whether a generating worker has room for one more request in its batch, KV and TPOT. Pure.

Room is judged twice. For a request that can wait, a short answer must stay within the TPOT bound,
with a margin. For one that is urgent, only the average answer must. So a burst uses up the slack
in TTFT first and the slack in TPOT next. In an overload, only a tenant that did not cause it can
be urgent.
"""

import math
from typing import Any

from splitserve.policy.books import GENERATING, PREFILL, Books
from splitserve.policy.forecast import handoff_ms, mean_step_ms, takes_prompts

_TPOT_MARGIN = 0.97  # for what the forecast leaves out, such as the growth of a batch's context
# Hand-offs that wait for decode keep their KV on prefill, which needs the rest to go on working.
_PARKED_SHARE = 0.75
# A prompt counts as at most this share of a worker's time for prompts, or the longest never fit.
_OWN_SHARE = 0.25


def has_room(
    books: Books, worker: Any, prompt_tokens: int, now_ms: float, is_local: bool, is_urgent: bool
) -> bool:
    """`is_local`: the worker would compute the prompt too."""
    state, rules, pool = books.state[0], books.rules[0], books.pools[GENERATING]
    num_added = 1 + state.num_awaiting_decode / pool.num_usable
    if not worker.in_flight and num_added < 2:
        return True
    grown = state.answer_square / (2 * state.answer_tokens)  # by the average request in flight
    batch = worker.in_flight + num_added
    held = worker.prompt_tokens + max(worker.generated_tokens, worker.in_flight * grown)
    held += prompt_tokens + state.awaiting_tokens / pool.num_usable + num_added * grown
    taken = held - worker.common_tokens + batch * pool.state_tokens
    fullness = max(batch / pool.max_batch_size, taken / pool.kv_tokens, 1.0)
    # After prefill's token has been sent, a wait for a place counts in TPOT, which may have slack.
    waits_in_tpot = rules.has_bounds and not (is_local or rules.holds_first_token)
    may_park = waits_in_tpot and (is_urgent or state.overload == 0)
    if fullness > 1 and not (
        may_park and _can_park(books, batch - batch / fullness, prompt_tokens)
    ):
        return False
    if not rules.has_bounds:
        return True

    held, batch = held / batch, batch / fullness  # each request's, and those that have a place
    step_ms = _loaded_step_ms(books, worker, prompt_tokens, batch, held, now_ms, is_local)
    state.decode_step_ms = min(step_ms, rules.tpot_ms * pool.tokens_per_step)
    tpot_ms, surplus = step_ms / pool.tokens_per_step, fullness - 1
    wait_ms = handoff_ms(books, prompt_tokens, step_ms) if waits_in_tpot else 0.0
    # Answers that began together end together, so even a small surplus can wait long for a place.
    place_ms = max(surplus, math.sqrt(surplus)) * state.answer_tokens * tpot_ms
    if tpot_ms + (wait_ms + place_ms) / short_answer_tokens(books) <= _TPOT_MARGIN * rules.tpot_ms:
        return True
    alone_ms = _step_ms(books, 0.0, 1.0, 0.0, 1.0, held)
    alone_wait_ms = handoff_ms(books, prompt_tokens, alone_ms) if waits_in_tpot else 0.0
    best_ms = alone_ms / pool.tokens_per_step + alone_wait_ms / state.answer_tokens
    mean_ms = fullness * tpot_ms + wait_ms / state.answer_tokens
    if is_urgent and best_ms <= rules.tpot_ms:
        return bool(mean_ms <= rules.tpot_ms)
    # Near the bound even when alone, a margin would leave no batch. Over it, waiting cannot help.
    is_halfway = best_ms > rules.tpot_ms or mean_ms <= (best_ms + rules.tpot_ms) / 2
    return bool(is_halfway and not surplus)


def _loaded_step_ms(
    books: Books,
    worker: Any,
    prompt_tokens: int,
    batch: float,
    held: float,
    now_ms: float,
    is_local: bool,
) -> float:
    """Its average step, with the prompts that it computes at the recent pace."""
    pool = books.pools[GENERATING]
    step_ms = _step_ms(books, 0.0, 1.0, 0.0, batch, held)
    if not takes_prompts(books, GENERATING):
        return step_ms
    most_ms = books.rules[0].tpot_ms * pool.tokens_per_step
    kept = _kept(books, worker, now_ms)
    prompts, tokens = kept * worker.recent_prompts, kept * worker.recent_tokens
    pairs = kept * worker.recent_pairs
    share = _prompts_share(books, prompts, tokens, pairs, batch, held, step_ms)
    if is_local:
        count = max(prompt_tokens - worker.cached, 1)
        pairs += count * (worker.cached + count / 2)
        own = _prompts_share(books, prompts + 1, tokens + count, pairs, batch, held, step_ms)
        own -= share
        share += max(min(own, _OWN_SHARE * (1 - step_ms / most_ms)), 0.0)
    step_ms /= max(1 - share, 1e-9)
    if step_ms <= _TPOT_MARGIN * most_ms or pool.prefill_first:
        return step_ms
    budget = max(pool.max_num_tokens - batch * pool.tokens_fed, 1.0)
    usual = max(books.state[0].computed_tokens, 1.0)
    return min(step_ms, _step_ms(books, budget, usual, 0.0, batch, held))


def short_answer_tokens(books: Books) -> float:
    """One standard deviation below the mean, or two in an overload. At least a quarter of it."""
    mean: float = books.state[0].answer_tokens
    spread = math.sqrt(max(books.state[0].answer_square - mean * mean, 0.0))
    return max(mean - (2 if books.state[0].overload > 0 else 1) * spread, mean / 4, 1.0)


def note_prompt(books: Books, worker: Any, prompt_tokens: int, now_ms: float) -> None:
    """A generating worker is to compute it, which takes time from its decodes."""
    kept, worker.recent_at_ms = _kept(books, worker, now_ms), now_ms
    count = max(prompt_tokens - worker.cached, 1)
    worker.recent_prompts = kept * worker.recent_prompts + 1
    worker.recent_tokens = kept * worker.recent_tokens + count
    worker.recent_pairs = kept * worker.recent_pairs + count * (worker.cached + count / 2)


def _prompts_share(
    books: Books,
    prompts: float,
    tokens: float,
    pairs: float,
    batch: float,
    held: float,
    decodes_ms: float,
) -> float:
    """Of a worker's time, which so many prompts in a window take from its decodes.

    It is found for steps as long as the bound allows, since only there does it decide anything.
    Prompts that come within one step share what it costs to have any, as launching it does.
    """
    if prompts < 1e-6:
        return 0.0
    pool = books.pools[GENERATING]
    most_ms: float = books.rules[0].tpot_ms * pool.tokens_per_step
    per_step = prompts * most_ms / _window_ms(books)
    chance, prompt = 1 - math.exp(-per_step), tokens / prompts
    together = prompt * per_step / chance
    batch = 0.0 if pool.prefill_first else batch
    budget = max(pool.max_num_tokens - batch * pool.tokens_fed, 1.0)
    num_steps: float = max(math.ceil(prompt * pool.num_ranks / budget), together / budget)
    cached = pairs / tokens - prompt / 2
    step_ms = _step_ms(books, together / num_steps, prompt, cached, batch, held)
    step_ms -= decodes_ms if batch else 0.0
    return chance * num_steps * step_ms / most_ms


def _kept(books: Books, worker: Any, now_ms: float) -> float:
    """Its sums are of the prompts in about the time of a short answer."""
    return math.exp((worker.recent_at_ms - now_ms) / _window_ms(books))


def _window_ms(books: Books) -> float:
    tpot_ms: float = books.rules[0].tpot_ms
    return short_answer_tokens(books) * tpot_ms


def _can_park(books: Books, num_waiting: float, prompt_tokens: int) -> bool:
    """`num_waiting` is for each generating worker."""
    prefill, num_tokens = books.pools[PREFILL], num_waiting * prompt_tokens
    num_tokens += num_waiting * prefill.state_tokens
    room = _PARKED_SHARE * prefill.kv_tokens * prefill.num_usable
    return bool(num_tokens * books.pools[GENERATING].num_usable <= room)


def _step_ms(
    books: Books, prefill: float, prompt: float, cached: float, batch: float, held: float
) -> float:
    """`mean_step_ms` on a generating worker, whose other instances are taken to be alike."""
    pool, costs, dense_ms = (
        books.pools[GENERATING],
        books.costs[GENERATING],
        books.dense_ms[GENERATING],
    )
    count, slowdown = pool.num_instances, float(pool.slowdown)
    return slowdown * mean_step_ms(
        costs, dense_ms, pool.tokens_fed, count * prefill, prompt, cached, count * batch, held
    )
