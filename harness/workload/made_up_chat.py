"""Made-up conversations: `chat`, or `chat:system=2000,user=50-150,answer=100-300,turns=4-8`."""

import re
from typing import NamedTuple

import numpy as np

from harness.workload.arrivals import USUAL_USERS, interleave
from harness.workload.context import context_of
from harness.workload.length_ranges import LengthRange, parse_range
from harness.workload.limits import MAX_ROWS
from harness.workload.prefixes import NO_ROW, prefix_tree
from harness.workload.sessions import in_order_of_appearance, previous_in_group
from harness.workload.workload import Lengths, Sessions, Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

_CHAT = re.compile(r"\s*chat\s*(?::(.*))?", re.IGNORECASE | re.DOTALL)
_CONVERSATIONS_A_USER = 8  # so that most of a pass lies between its empty start and its end


class ChatShape(NamedTuple):
    system: LengthRange = LengthRange(1000, 1000)  # tokens that every conversation begins with
    document: LengthRange = LengthRange(0, 0)  # tokens that follow, each conversation's own
    user: LengthRange = LengthRange(50, 150)
    answer: LengthRange = LengthRange(100, 300)
    turns: LengthRange = LengthRange(4, 6)  # so that the last fits 4,096 tokens
    users: LengthRange = LengthRange(USUAL_USERS, USUAL_USERS)  # conversations open at once
    pause: LengthRange = LengthRange(0, 0)  # seconds after an answer; if given, turns wait for it


def is_chat(name: str) -> bool:
    return _CHAT.fullmatch(name) is not None


def made_up_chat(name: str, spec: Spec) -> Workload:
    given = _given(name)
    name = ":".join(filter(None, ["chat", ",".join(f"{k}={v}" for k, v in given.items())]))
    shape = ChatShape(**given)
    cap = min(shape.answer.most, spec.max_output_tokens or shape.answer.most)
    _check(name, shape, cap, spec)
    rng = np.random.default_rng(spec.seed)

    def draw(lengths: LengthRange, count: int) -> Lengths:
        return rng.integers(lengths.least, lengths.most + 1, count, np.int32)

    num_turns = draw(shape.turns, _CONVERSATIONS_A_USER * shape.users.most)
    firsts, count = np.cumsum(num_turns) - num_turns, int(num_turns.sum())
    new_lens, output_lens = draw(shape.user, count), np.minimum(draw(shape.answer, count), cap)
    new_lens[firsts] += draw(shape.document, len(firsts))
    before = np.cumsum(new_lens + output_lens) - new_lens - output_lens
    shared_lens = shape.system.most + before - np.repeat(before[firsts], num_turns)
    prompt_lens = (shared_lens + new_lens).astype(np.int32)

    order = interleave(num_turns, shape.users.most, rng)
    sources = np.roll(np.argsort(order), 1)  # the row of the turn before
    sources[firsts] = 0  # the first request brings the system prompt
    sources[order[0]], shared_lens[order[0]] = NO_ROW, 0
    sessions = None
    if "pause" in given:
        ids = in_order_of_appearance(np.repeat(firsts, num_turns)[order])
        follows = previous_in_group(ids)
        sessions = Sessions(
            ids=ids,
            follows=follows,
            pauses_s=rng.uniform(*shape.pause, count) * (follows != np.arange(count)),
            shared_tokens=np.full(count, shape.system.most, np.int32),
        )
    is_cut = cap < shape.answer.most
    return Workload(
        name=name,
        prompt_lens=prompt_lens[order],
        output_lens=output_lens[order],
        max_output_tokens=cap,
        longest_request=int((prompt_lens + output_lens).max()),
        prefixes=prefix_tree(
            sources[order],
            shared_lens[order].astype(np.int32),
            is_stated=True,
            lasting_len=shape.system.most,
        ),
        sessions=sessions,
        notes=(f"--max-output-tokens cuts the longer answers to {cap}.",) if is_cut else (),
    )


def _given(name: str) -> dict[str, LengthRange]:
    given = {}
    for setting in filter(str.strip, name.partition(":")[2].split(",")):
        key, _, text = setting.partition("=")
        key, lengths = key.strip().lower(), parse_range(text)
        if key not in ChatShape._fields or lengths is None or key in given:
            raise BadInput(
                f"workload chat: cannot read {setting!r:.80}: write it like "
                f"chat:system=2000,turns=4-8, with each of {', '.join(ChatShape._fields)} "
                "at most once"
            )
        given[key] = lengths
    return given


def _check(name: str, shape: ChatShape, cap: int, spec: Spec) -> None:
    for key, lengths in shape._asdict().items():
        if lengths.least > lengths.most:
            raise BadInput(f"workload {name}: write a range with its smaller end first")
        if key in ("system", "users") and lengths.least != lengths.most:
            raise BadInput(f"workload {name}: {key} takes one number, not a range")
        if key not in ("system", "document", "pause") and not lengths.least:
            raise BadInput(f"workload {name}: {key} must be at least 1")
    if _CONVERSATIONS_A_USER * shape.users.most * shape.turns.most > MAX_ROWS:
        raise BadInput(f"workload {name} could have over {MAX_ROWS:,} requests: give fewer users")
    longest = shape.system.most + shape.document.most + shape.turns.most * (shape.user.most + cap)
    context_of(spec).check(f"the last turn of {name}", longest - cap, cap)
