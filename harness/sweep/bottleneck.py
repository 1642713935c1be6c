"""What limited a trial, in plain words, from the workers' counters while it ran. Pure."""

from collections.abc import Sequence

import msgspec

from harness.mlperf.verdict import Trial
from harness.results import Stages
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Role
from splitserve.runtime.messages import StageTotals, WorkerStatus

_FULL = 0.95
_BUSY = 0.7
_STAGE_WORDS = {
    "queue_ms": "in the queue",
    "prefill_ms": "in prefill",
    "handoff_ms": "being handed off",
    "decode_ms": "decoding",
}


class StatusSample(msgspec.Struct, frozen=True):
    at_s: float
    workers: tuple[WorkerStatus, ...]
    stages: StageTotals | None = None


class _PoolUse(msgspec.Struct, frozen=True):
    busy: float  # share of the time that its workers were computing
    kv: float  # greatest share of the blocks in use
    batch: int  # most requests running in one worker
    preemptions: int


def stages_between(before: StageTotals | None, after: StageTotals | None) -> Stages | None:
    if not before or not after or after.num_requests <= before.num_requests:
        return None
    count = after.num_requests - before.num_requests
    return Stages(
        **{name: (getattr(after, name) - getattr(before, name)) / count for name in _STAGE_WORDS}
    )


def host_hit_rate(samples: Sequence[StatusSample]) -> float | None:
    """None without a tier of host memory, or if the workers do not count its hits."""
    pools = [sample.workers for sample in samples]
    num_tokens = _growth(pools, "prompt_tokens")
    if not (num_tokens and any(each.host_blocks_total for each in pools[-1])):
        return None
    return _growth(pools, "host_cached_tokens") / num_tokens


def _growth(pools: Sequence[Sequence[WorkerStatus]], counter: str) -> float:
    first, last = (sum(getattr(each, counter) or 0 for each in pools[at]) for at in (0, -1))
    return float(last - first)


def limited_by(trial: Trial, groups: Sequence[WorkerGroup], samples: Sequence[StatusSample]) -> str:
    if trial.outcome in ("failed", "refused", "overloaded", "too few queries"):
        return trial.reason
    if (trial.concurrency or trial.sessions) and trial.valid:
        # No bound is at stake: say what holds throughput back.
        trial = msgspec.structs.replace(trial, tightest=None)
    bound = f"{trial.tightest}: " if trial.tightest else ""
    if trial.limited_by:
        return bound + trial.limited_by
    if trial.uncontended and trial.outcome == "too slow":
        return f"{bound}one request alone takes too long"
    uses = [_use_of(group.pool.role, samples) for group in groups]
    known = [use for use in uses if use]
    cause = _from_counters(trial, groups[-1], known) if known == uses else _from_stages(trial)
    return bound + cause + ("; the load generator was saturated too" if trial.saturated else "")


def _use_of(role: Role, samples: Sequence[StatusSample]) -> _PoolUse | None:
    """None if a worker keeps no counters, as NVIDIA's do not."""
    pools = [[each for each in sample.workers if each.role is role] for sample in samples]
    if len(pools) < 2 or any(each.step_s is None for each in (*pools[0], *pools[-1])):
        return None
    seen = [each for pool in pools for each in pool]
    span_s = samples[-1].at_s - samples[0].at_s
    return _PoolUse(
        busy=min(1.0, _growth(pools, "step_s") / (len(pools[0]) * span_s)),
        kv=max(
            1 - (each.blocks_free or 0) / each.blocks_total for each in seen if each.blocks_total
        ),
        batch=max((each.in_flight or 0) - (each.queued or 0) for each in seen),
        preemptions=int(_growth(pools, "preemptions")),
    )


def _from_counters(trial: Trial, group: WorkerGroup, uses: list[_PoolUse]) -> str:
    decode, prefill = uses[-1], uses[0] if len(uses) > 1 else None
    name = "decode" if group.pool.role is Role.DECODE else "aggregated"
    beside = f" while prefill idles {1 - prefill.busy:.0%}" if prefill else ""
    if decode.preemptions or decode.kv >= _FULL:
        return f"the {name} workers' KV cache is full ({decode.preemptions:,} preemptions){beside}"
    if trial.tightest != "TPOT" and decode.batch >= group.engine.max_batch_size:
        return f"{name} batches are full at {group.engine.max_batch_size} requests{beside}"
    if prefill and prefill.kv >= _FULL:
        return "prefill's KV cache is full of prompts that wait to be handed off"
    if trial.tightest == "TPOT":
        shared = "" if group.pool.role is Role.DECODE else " and prefill in the same steps"
        return f"{name} steps are too slow with up to {decode.batch:,} requests{shared}{beside}"
    if prefill and (prefill.busy >= _BUSY or trial.tightest):
        bursts = "" if prefill.busy >= _BUSY else "bursts queue at prefill, which is "
        return (
            f"{bursts or 'prefill '}{prefill.busy:.0%} busy while {name} idles "
            f"{1 - decode.busy:.0%}"
        )
    if trial.tightest:
        return f"prompts queue behind other work, with workers {decode.busy:.0%} busy"
    return f"{name} workers {decode.busy:.0%} busy{beside}"


def _from_stages(trial: Trial) -> str:
    if trial.stages is None:
        return "the workers keep no counters that say why"
    names = {"TTFT": ("queue_ms", "prefill_ms"), "TPOT": ("handoff_ms", "decode_ms")}
    spent_ms = {
        name: getattr(trial.stages, name) for name in names.get(trial.tightest or "", _STAGE_WORDS)
    }
    longest = max(spent_ms, key=spent_ms.__getitem__)
    return f"a request spends {spent_ms[longest]:,.0f} ms {_STAGE_WORDS[longest]}"
