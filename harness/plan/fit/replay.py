"""A published run that the planner can repeat with any constants."""

from abc import ABC, abstractmethod

from msgspec import structs

from harness.models import config_of
from harness.plan.costs.fitted import Constants, Fit
from harness.plan.costs.gpu_machine import GpuMachine
from harness.plan.costs.steady import Floats
from harness.plan.search.runs import Groups, Runs
from harness.plan.search.settings import Sizer
from splitserve.config.layout import Layout
from splitserve.config.spec import Spec


class Replay(ABC):
    """Its figures are tokens/s, TPOT and TTFT, as logarithms."""

    measured: Floats
    weights: Floats  # of each figure in a fit; 0 for one that was not published

    def __init__(self, spec: Spec, layout: Layout, runs: Runs) -> None:
        self.spec, self.layout, self.runs = spec, layout, runs
        self.machine = GpuMachine(spec, config_of(spec))
        self._sized = self.groups(self.machine.constants)

    def constants_in(self, fit: Fit) -> Constants:
        return fit.constants(self.machine.kernels)

    def groups(self, constants: Constants) -> Groups:
        """The workers that `plan` would size, had it these constants."""
        self.machine.constants = constants
        spec = structs.replace(self.spec, acceptance=constants.acceptance)
        return Sizer(spec, self.machine, self.runs.workload).groups(self.layout)

    def repriced(self, constants: Constants) -> Groups:
        """Much quicker than `groups`: the costs follow the constants, and the settings stay."""
        self.machine.constants = constants
        acceptance = constants.acceptance if self.spec.speculation else 0.0
        return tuple(
            structs.replace(
                group,
                costs=self.machine.costs(self.layout, group.pool, self.runs.shape),
                engine=structs.replace(group.engine, acceptance=acceptance),
            )
            for group in self._sized
        )

    @abstractmethod
    def estimated(self, constants: Constants) -> Floats:
        """The figures by arithmetic, which is quick and smooth, though only roughly right."""

    @abstractmethod
    def simulated(self, constants: Constants) -> Floats:
        """The figures that the planner gives."""
