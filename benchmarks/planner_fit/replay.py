"""A published run that the planner can repeat with any constants."""

from abc import ABC, abstractmethod
from dataclasses import replace

from msgspec import structs

from harness.plan.costs.fitted import Constants, Fit
from harness.plan.costs.steady import Floats
from harness.plan.pools import Groups, with_engine
from harness.plan.question import Question
from harness.plan.settings.chooser import EngineSettingsChooser
from splitserve.config.layout import Layout
from splitserve.config.spec import Spec


class Replay(ABC):
    """Its figures are tokens/s, TPOT and TTFT, as logarithms."""

    measured: Floats
    weights: Floats  # of each figure in a fit; 0 for one that was not published

    def __init__(self, spec: Spec, layout: Layout, question: Question) -> None:
        self.spec, self.layout, self._question = spec, layout, question
        self.load, [self.machine] = self._question.load, self._question.machines
        self.kernels = self.machine.engine.kernels
        self.family = self.machine.config.model_type  # so Kimi K2.5 is of DeepSeek-R1's
        self._sized = self.groups(self.machine.constants)

    def constants_in(self, fit: Fit) -> Constants:
        return fit.constants(self.kernels)

    def groups(self, constants: Constants) -> Groups:
        """The workers that `plan` would size, had it these constants."""
        return EngineSettingsChooser(self._with(constants)).groups(self.layout)

    def repriced(self, constants: Constants) -> Groups:
        """Much quicker than `groups`: the costs follow the constants, and the settings stay."""
        question = self._with(constants)
        [machine] = question.machines
        return tuple(
            structs.replace(group, costs=machine.costs(self.layout, group.pool, self.load.request))
            for group in with_engine(self._sized, acceptance=question.choices.acceptance)
        )

    def _with(self, constants: Constants) -> Question:
        acceptance = constants.acceptance if self.spec.speculation else 0.0
        return replace(
            self._question,
            machines=(replace(self.machine, constants=constants),),
            choices=replace(self._question.choices, acceptance=acceptance),
        )

    @abstractmethod
    def estimated(self, constants: Constants) -> Floats:
        """The figures by arithmetic, which is quick and smooth, though only roughly right."""

    @abstractmethod
    def simulated(self, constants: Constants) -> Floats:
        """The figures that the planner gives."""
