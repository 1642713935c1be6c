"""Sessions as a live load: the turns that the planner draws, each sent when its wait is over."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from time import monotonic

import numpy as np

from harness.mlperf import rules
from harness.mlperf.client import LoadClient
from harness.mlperf.job import ClosedLoop, SessionTurns
from harness.workload.prefixes import NO_ROW
from harness.workload.session_draws import SessionDraws
from harness.workload.workload import Sessions, Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

# A draw lasts its time at 100 tokens a second, and a server may be faster.
_SPARE_TURNS = 10


def judged_seconds(spec: Spec, draws: SessionDraws) -> float:
    """About how long a run takes after it has settled."""
    assert spec.sessions
    num_rounds = rules.closed_loop_queries(spec) / spec.sessions
    return max(num_rounds * draws.turn_s, spec.min_duration_s or 0.0)


def draw_turns(spec: Spec, workload: Workload) -> tuple[Workload, SessionTurns]:
    """A workload whose rows are one run's turns, and when to send each."""
    assert spec.sessions and workload.sessions
    draws = SessionDraws(workload, spec.seed)
    drawn_s = _SPARE_TURNS * (draws.settle_s + judged_seconds(spec, draws))
    if spec.sessions * drawn_s / draws.turn_s > rules.MAX_QUERIES:
        raise BadInput(
            f"a run with {spec.sessions:,} sessions might have more than the limit of "
            f"{rules.MAX_QUERIES:,} queries: give fewer sessions, or a shorter run"
        )
    turns = draws.turns(spec.sessions, drawn_s)
    rows, limits = turns.rows, workload.output_limits
    of_turns = replace(
        workload,
        prompt_lens=workload.prompt_lens[rows],
        output_lens=workload.output_lens[rows],
        output_limits=None if limits is None else limits[rows],
        prompts=workload.prompts and [workload.prompts[row] for row in rows],
        references=None,
        arrivals_s=None,
        prefixes=turns.prefixes,
        sessions=Sessions(
            ids=workload.sessions.ids[rows],
            follows=np.where(turns.follows == NO_ROW, np.arange(len(rows)), turns.follows),
            pauses_s=turns.pauses_s,
            shared_tokens=workload.sessions.shared_tokens[rows],
        ),
    )
    return of_turns, SessionTurns(
        follows=turns.follows.tolist(),
        pauses_s=turns.pauses_s.tolist(),
        lasts=frozenset(np.flatnonzero(turns.is_last).tolist()),
        num_primers=turns.num_primers,
        settle_s=turns.settle_s,
    )


async def run_sessions(
    turns: SessionTurns, length: ClosedLoop, answered: "asyncio.Queue[int]", client: LoadClient
) -> None:
    """Fill the caches, let them settle, and judge the turns that are sent after that."""
    loop, followers = asyncio.get_running_loop(), defaultdict(list)
    for turn, earlier in enumerate(turns.follows):
        followers[earlier].append(turn)
    is_primed, has_enough, is_over = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def send(turn: int, due_s: float) -> None:
        if not is_over.is_set():
            # Latency runs from the due time, which the loop's timer may round down.
            client.issue([(turn, turn)], min(due_s, monotonic()))
            if client.num_issued >= length.min_queries:
                has_enough.set()

    async def follow_answers() -> None:
        ended = NO_ROW
        while ended not in turns.lasts:
            for turn in followers.pop(ended, ()):
                pause_s = turns.pauses_s[turn]
                loop.call_later(pause_s, send, turn, monotonic() + pause_s)
            if ended == turns.num_primers - 1:
                is_primed.set()
            ended = await answered.get()
        if not is_over.is_set():
            client.stop("failed", "the sessions ran out of turns, since answers came so fast")

    following = asyncio.ensure_future(follow_answers())
    await is_primed.wait()
    await asyncio.sleep(turns.settle_s)
    client.start_judging()
    await asyncio.sleep(length.min_duration_s)
    await has_enough.wait()
    is_over.set()
    following.cancel()
    client.close()
    await client.drained.wait()
