"""The file that `splitserve calibrate` writes: corrections to the predicted step costs."""

from typing import Annotated

import msgspec
from msgspec import Meta, structs

from splitserve.config.deployment import Basis
from splitserve.config.layout import Layout
from splitserve.config.spec import BackendName, Device, Weights
from splitserve.policy.step_costs import StepCosts

Factor = Annotated[float, Meta(ge=1e-3, le=1e3)]


class Correction(msgspec.Struct, frozen=True, kw_only=True):
    step_factor: Factor = 1.0  # on the time of the smallest step, which is mostly reading weights
    work_factor: Factor = 1.0  # on all that tokens and requests add to that
    split_factor: Factor = 1.0  # on both, in a layout that has a prefill pool

    @classmethod
    def of(cls, factor: float) -> "Correction":
        """Every step takes `factor` times as long."""
        return cls(step_factor=factor, work_factor=factor)

    def for_layout(self, layout: Layout) -> "Correction":
        by = self.split_factor if layout.prefill else 1.0
        return Correction(step_factor=self.step_factor * by, work_factor=self.work_factor * by)

    def apply(self, costs: StepCosts) -> StepCosts:
        least_ms, work = costs.dense_ms[0], self.work_factor
        return structs.replace(
            costs,
            dense_ms=tuple(
                least_ms * self.step_factor + (ms - least_ms) * work for ms in costs.dense_ms
            ),
            prefill_step_ms=costs.prefill_step_ms * work,
            prefill_token_ms=costs.prefill_token_ms * work,
            pair_ms=costs.pair_ms * work,
            decode_ms=costs.decode_ms * work,
            context_token_ms=costs.context_token_ms * work,
            request_ms=costs.request_ms * work,
            launch_ms=costs.launch_ms * work,
            draft_step_ms=costs.draft_step_ms * self.step_factor,
            uneven_token_ms=costs.uneven_token_ms * work,
        )


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    basis: Basis
    model: str
    weights: Weights
    device: Device
    backend: BackendName | None = None  # None in the first files, whose GPU costs were others
    correction: Correction
    num_runs: int
    # The mean relative error over those runs.
    error_before: float
    error_after: float
