"""A layout's pools with their settings and costs, found by what they do."""

from collections.abc import Callable
from typing import Any

from msgspec import structs

from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Role
from splitserve.policy.step_costs import StepCosts

Groups = tuple[WorkerGroup, ...]  # prefill first, if there is one


def generating(groups: Groups) -> WorkerGroup:
    return next(group for group in groups if group.pool.role is not Role.PREFILL)


def prefilling(groups: Groups) -> WorkerGroup:
    """The prefill pool, or else the aggregated one."""
    return next(group for group in groups if group.pool.role is not Role.DECODE)


def costs_of(group: WorkerGroup) -> StepCosts:
    assert group.costs is not None, "only a model that can be planned has costs"
    return group.costs


def with_generating(groups: Groups, **changes: Any) -> Groups:
    return tuple(
        group if group.pool.role is Role.PREFILL else structs.replace(group, **changes)
        for group in groups
    )


def with_engine(groups: Groups, **changes: Any) -> Groups:
    return tuple(structs.replace(g, engine=structs.replace(g.engine, **changes)) for g in groups)


def with_costs(groups: Groups, change: Callable[[StepCosts], StepCosts]) -> Groups:
    """The same settings, since those are what is deployed, on a faster or slower machine."""
    return tuple(structs.replace(group, costs=change(costs_of(group))) for group in groups)


def num_devices(groups: Groups) -> int:
    return sum(group.pool.num_devices for group in groups)
