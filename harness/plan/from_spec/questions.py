"""A spec and its workload as a `Question`."""

from typing import Any

import numpy as np
from msgspec import structs

from deploy.backends import backend_of
from harness.mlperf.rules import RunRules, run_rules
from harness.models import bounds_of, with_prefix_caching
from harness.plan.from_spec.machines import acceptance_of, machine_for
from harness.plan.loads.closed_loop import ClosedLoop
from harness.plan.loads.load import Load
from harness.plan.loads.offline import Offline
from harness.plan.loads.rate import Rate
from harness.plan.loads.sessions import Sessions
from harness.plan.loads.trace import Trace
from harness.plan.question import Choices, Question
from harness.workload.workload import Workload
from splitserve.config.layout import Layout, Role
from splitserve.config.spec import PoolSpec, Spec
from splitserve.config.stock_settings import routes_hybrids
from splitserve.errors import BadInput

_USUAL_REQUEST = (512, 256)  # assumed when there is no workload
# Where workers, router and client share a few cores, an answer's last chunk waits among those of
# its whole batch, which makes short answers late near the TPOT bound. From emulation on two cores.
_SHARED_CORES_DELIVERY_MS = 16.0


def question_of(spec: Spec, workload: Workload | None) -> Question:
    """Raises UnsupportedModel for a model that cannot be planned."""
    machines = tuple(machine_for(structs.replace(spec, device=kind)) for kind in spec.kinds)
    backend, context = backend_of(spec), machines[0].config.max_position_embeddings
    if spec.max_seq_len and spec.max_seq_len > context:
        raise BadInput(
            f"--max-seq-len {spec.max_seq_len} is more than {spec.model}'s context "
            f"of {context:,} tokens"
        )

    def can_run(layout: Layout) -> bool:
        needs_our_router = layout.is_hybrid and not routes_hybrids(spec)
        refusal = backend.model_refusal(spec, machines[0].config, is_split=bool(layout.prefill))
        return not (needs_our_router or refusal or backend.layout_refusal(spec, layout))

    load = load_of(spec, workload or _usual_workload(spec.max_seq_len or context))
    return Question(machines=machines, load=load, choices=choices_of(spec), can_run=can_run)


def load_of(spec: Spec, workload: Workload, *, whole_trace: bool = True) -> Load:
    """Without `whole_trace` a run replays only as much of a trace as a live trial would."""
    common: dict[str, Any] = {"workload": workload, "bounds": bounds_of(spec), "seed": spec.seed}
    if spec.concurrency:
        rules = RunRules(
            min_duration_s=spec.min_duration_s or 0,
            min_queries=spec.min_queries or 0,
            whole_passes=False,
        )
        return ClosedLoop(
            **common, rules=rules, concurrency=spec.concurrency, bounds_count=spec.has_bounds
        )
    common["rules"] = run_rules(spec, workload)
    if spec.scenario == "offline":
        return Offline(**common)
    common["has_queue"] = spec.router != "dynamo"
    shares_cores = not backend_of(spec).runs_model or spec.device == "cpu"
    common["delivery_ms"] = _SHARED_CORES_DELIVERY_MS * shares_cores
    if workload.sessions:
        return Sessions(**common)
    return Rate(**common) if workload.arrivals_s is None else Trace(**common, is_whole=whole_trace)


def choices_of(spec: Spec) -> Choices:
    return Choices(
        engine=backend_of(spec).facts,
        pools={role: overrides_for(spec, role) for role in Role},
        max_seq_len=spec.max_seq_len,
        kv_fraction=spec.kv_fraction,
        prefix_caching=bool(with_prefix_caching(spec).prefix_caching),
        num_drafts=spec.num_drafts,
        acceptance=acceptance_of(spec),
        holds=_holds(spec),
    )


def overrides_for(spec: Spec, role: Role) -> PoolSpec:
    """The user's settings for a pool: its own table's, else the spec's."""
    table = spec.prefill if role is Role.PREFILL else spec.decode
    return PoolSpec(
        max_batch_size=table.max_batch_size or spec.max_batch_size,
        max_num_tokens=table.max_num_tokens or spec.max_num_tokens,
        kv_blocks=table.kv_blocks or spec.kv_blocks,
        engine=_merged(spec.engine, table.engine),
    )


def _merged(base: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in extra.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both else value
    return merged


def _holds(spec: Spec) -> tuple[bool, ...]:
    if spec.hold_first_token is not None:
        return (spec.hold_first_token,)
    if spec.router == "dynamo" or not backend_of(spec).facts.keeps_first_token:
        return (True,)  # every token comes through decode
    # Published closed-loop runs hold it, and their tokens/s a user is then decode's alone.
    return (True, False) if spec.concurrency else (False, True)


def _usual_workload(context: int) -> Workload:
    """It shapes the settings, but no memory need be found for it."""
    prompt, answer = (np.array([min(n, max(context // 2, 1))], np.int32) for n in _USUAL_REQUEST)
    return Workload(
        name="", prompt_lens=prompt, output_lens=answer, max_output_tokens=1, longest_request=2
    )
