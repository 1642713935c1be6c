"""What `python -m benchmarks.planner_fit.refit` derives from published results."""

from functools import cache
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import structs

from splitserve.config.engines import Kernels
from splitserve.config.spec import Device, Scenario, Weights
from splitserve.files import read_json

FITTED_FILE = Path(__file__).with_name("fitted.json")

ModelKind = Literal["dense", "experts"]
Edges = dict[ModelKind, dict[Kernels, tuple[float, float]]]


class Constants(msgspec.Struct, frozen=True, kw_only=True):
    """What tables of single kernels cannot show. Each is a positive time, or a factor on one.

    The defaults are where a fit starts, and what it stays near where the results say little.
    """

    # A real step's time over the tables'. They leave alone the time to read the weights.
    arithmetic: float = 1.0
    fp4: float = 1.0  # on top of that, for nvfp4
    expert_arithmetic: float = 1.0
    all_reduce: float = 1.0
    prefill_attention: float = 1.0
    decode_attention: float = 1.0
    sparse_attention: float = 1.0  # its tables time whole modules, whose small kernels engines fuse
    kernel_us: float = 2.0  # each kernel's start and tail, within a CUDA graph
    eager_us: float = 5.0  # the further gap between kernels that are launched one by one
    launch_us: float = 30.0  # the host's time to launch one of those
    network_us: float = 30.0  # an exchange between machines
    hop_us: float = 3.0  # each send of a ring that gathers the attention-dp ranks' tokens
    request_ms: float = 0.7  # the host's time to take a request in
    tokenize_us: float = 2.0  # for each token of a prompt, before it reaches the scheduler
    draft_ms: float = 0.5  # the host's time for each draft of a step
    draft_odds: float = 3.0  # that each further draft is kept

    @property
    def acceptance(self) -> float:
        return round(self.draft_odds / (1 + self.draft_odds), 3)


class Fit(msgspec.Struct, frozen=True, kw_only=True):
    """Constants that all share, and each engine's factors on some of them."""

    common: Constants = Constants()
    engines: dict[Kernels, dict[str, float]] = {}

    def constants(self, kernels: Kernels) -> Constants:
        factors = self.engines.get(kernels, {}).items()
        return structs.replace(
            self.common, **{name: getattr(self.common, name) * by for name, by in factors}
        )


class BestResult(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    weights: Weights
    device: Device
    num_devices: int
    scenario: Scenario
    tokens_per_s: float
    source: str


class Fitted(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    fit: Fit
    # The factors on step time, fast and slow, between which most left-out results fell.
    edges: Edges
    checked: tuple[tuple[Device, Kernels], ...]  # what the results were measured on
    published: tuple[BestResult, ...]  # MLPerf's


@cache
def fitted() -> Fitted:
    return read_json(FITTED_FILE, Fitted)
