"""Our workers with no model: each step and transfer lasts what the planner says."""

from deploy.backends.builtin import BuiltinBackend
from splitserve.config.deployment import Deployment, WorkerGroup


class Emulated(BuiltinBackend):
    name = "emulated"
    title = "the emulated backend"
    basis = "emulated"
    worker_requirements = frozenset({"nixl-cu12"})
    runs_model = False

    def fixed_at_start(self, deployment: Deployment, group: WorkerGroup) -> object:
        return group.engine, group.costs
