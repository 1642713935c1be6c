"""A deployment's status, from fresh answers of its children."""

import asyncio
import os
from collections import Counter
from collections.abc import Sequence

import msgspec

from deploy.backends import backend_of
from deploy.supervisor.child import Child, WorkerChild
from splitserve.config.deployment import Deployment
from splitserve.runtime.messages import (
    DeploymentStatus,
    Poll,
    ProcessStatus,
    Report,
    RouterStatus,
    StageTotals,
    WorkerStatus,
)
from splitserve.traffic.verdict import traffic_of

_SUMMED = (
    "in_flight",
    "arrivals",
    "arrived_prompt_tokens",
    "completed",
    "answer_tokens",
    "migrations",
    "local_prefills",
)


async def status_of(
    deployment: Deployment, url: str | None, workers: Sequence[WorkerChild], front: Sequence[Child]
) -> DeploymentStatus:
    children: list[Child] = [*workers, *front]
    answers = await asyncio.gather(*(_ask(child) for child in children))
    reports = dict(zip(children, answers, strict=True))
    states = {child: _state_of(child, report) for child, report in reports.items()}
    by_role = sorted(workers, key=lambda child: not child.name.startswith("prefill"))
    return DeploymentStatus(
        model=deployment.model,
        layout=str(deployment.layout),
        backend=deployment.backend,
        basis=backend_of(deployment).basis,
        url=url,
        pid=os.getpid(),
        ready=bool(children) and all(state == "ready" for state in states.values()),
        workers=tuple(_worker(child, states[child], reports[child]) for child in by_role),
        processes=tuple(
            ProcessStatus(name=c.name, pid=_pid_of(c), state=states[c], restarts=c.restarts)
            for c in front
        ),
        groups=deployment.groups,
        replicas=deployment.replicas,
        router=_router([report for report in answers if report]),
        traffic=traffic_of([report.recent for report in answers if report and report.recent]),
    )


def _router(reports: Sequence[Report]) -> RouterStatus | None:
    """The routers' counts together, with the refusals that frontends made in their name."""
    routers = [report.router for report in reports if report.router]
    if not routers:
        return None
    refusals: Counter[str] = Counter()
    for router in routers:
        refusals.update(router.refusals)
    # Routers are told of these up to a second later.
    refusals["held_off"] = sum(report.held_off for report in reports)
    stages = [msgspec.structs.astuple(router.stages) for router in routers if router.stages]
    totals = dict(
        zip(StageTotals.__struct_fields__, map(sum, zip(*stages, strict=True)), strict=False)
    )
    return msgspec.structs.replace(
        max(routers, key=lambda router: router.num_routers),  # the one that dispatches
        **{name: sum(getattr(router, name) for router in routers) for name in _SUMMED},
        prefill_workers=min(router.prefill_workers for router in routers),
        decode_workers=min(router.decode_workers for router in routers),
        refusals=dict(+refusals),
        stages=msgspec.convert(totals, StageTotals) if stages else None,
        warnings=tuple(dict.fromkeys(line for router in routers for line in router.warnings)),
    )


async def _ask(child: Child) -> Report | None:
    return None if child.state in ("starting", "down") else await child.ask(Poll())


def _state_of(child: Child, report: Report | None) -> str:
    if child.state in ("starting", "draining", "down"):
        return child.state
    return report.worker.state if report and report.worker else child.state_in(report)


def _pid_of(child: Child) -> int | None:
    return child.process.pid if child.process else None


def _worker(child: WorkerChild, state: str, report: Report | None) -> WorkerStatus:
    own = (report and report.worker) or WorkerStatus(role=child.group.pool.role, pid=_pid_of(child))
    return msgspec.structs.replace(
        own, name=child.name, state=state, restarts=child.restarts, devices=child.devices
    )
