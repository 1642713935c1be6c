"""How many tokens a streamed chunk holds, and how many frontends and routers relay the chunks."""

import math
from typing import NamedTuple

from msgspec import structs

from deploy.backends import backend_of
from harness.plan.costs.steady import smooth_interval
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Role
from splitserve.config.spec import MAX_FRONT_COUNT, Spec
from splitserve.host import num_usable_cores
from splitserve.policy.step_costs import StepWork

# CPU time in a frontend, and about as much in a router: see `benchmarks/chunk_cost.py`.
_CHUNK_S, _REQUEST_S = 70e-6, 3e-3
_BUSY_SHARE = 0.5  # of a core for each, since chunks come in bursts
# In a rehearsal, the workers and the client relay each chunk on the same cores.
_REHEARSED_CHUNKS_PER_CORE, _REHEARSED_CORES_PER_ROUTER = 500, 4
_LONGEST_INTERVAL = 50


class Streaming(NamedTuple):
    groups: tuple[WorkerGroup, ...]  # with their stream interval
    num_routers: int = 1  # and as many frontends
    notes: tuple[str, ...] = ()


def streaming_for(spec: Spec, groups: tuple[WorkerGroup, ...]) -> Streaming:
    """The fewest routers that keep streams smooth at the planned load, and their least interval."""
    group, given = groups[-1], spec.stream_interval
    if spec.device == "cpu" or not (group.costs and group.admission and group.admission.qps):
        interval = given or group.engine.stream_interval  # a CPU's is priced in its step costs
        return Streaming(_with_interval(groups, interval), 1, _notes(spec, interval, 1))
    qps = group.admission.qps * spec.replicas
    tokens_per_s = qps * group.admission.answer_tokens

    def num_routers(interval: int) -> int:
        busy_cores = qps * _REQUEST_S + tokens_per_s / interval * _CHUNK_S
        return math.ceil(busy_cores / _BUSY_SHARE)

    smooth = min(smooth_interval(_longest_step_ms(group)), _LONGEST_INTERVAL)
    enough = max(num_routers(smooth), min(spec.routers, spec.frontends))
    interval = given or next(i for i in range(1, smooth + 1) if num_routers(i) <= enough)
    most, why = MAX_FRONT_COUNT if spec.router == "splitserve" else 1, ""
    if not backend_of(spec).runs_model:
        num_cores = num_usable_cores()
        most = min(most, max(num_cores // _REHEARSED_CORES_PER_ROUTER, 1))
        least = math.ceil(tokens_per_s / (_REHEARSED_CHUNKS_PER_CORE * num_cores))
        if not given and least > interval:
            why = f", since this rehearsal has only {num_cores} cores. On GPUs it is {interval}"
            interval = min(least, _LONGEST_INTERVAL)
    count = min(num_routers(interval), most)
    return Streaming(_with_interval(groups, interval), count, _notes(spec, interval, count, why))


def _longest_step_ms(group: WorkerGroup) -> float:
    """With a full batch that reads the whole KV pool, and a full token budget of prompts."""
    assert group.costs
    engine = group.engine
    spare = max(engine.max_num_tokens - engine.max_batch_size * (1 + engine.num_drafts), 0)
    work = StepWork(
        num_prefill_tokens=spare if group.pool.role is Role.AGGREGATED else 0,
        num_decodes=engine.max_batch_size,
        num_context_tokens=engine.num_blocks * engine.block_size,
    )
    return group.costs.step_ms(work)


def _with_interval(groups: tuple[WorkerGroup, ...], interval: int) -> tuple[WorkerGroup, ...]:
    return tuple(
        structs.replace(group, engine=structs.replace(group.engine, stream_interval=interval))
        for group in groups
    )


def _notes(spec: Spec, interval: int, count: int, why: str = "") -> tuple[str, ...]:
    notes = []
    if interval > 1 and not spec.stream_interval:
        if spec.device == "cpu":
            why = ", since relaying each token would slow the workers' cores"
        notes.append(f"Answers stream {interval} tokens a chunk{why} (--stream-interval).")
    if count > min(spec.routers, spec.frontends):
        notes.append(f"The planned load needs {count} frontends and {count} routers, a core each.")
    return tuple(notes)
