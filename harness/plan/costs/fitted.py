"""What `python -m harness.plan.fit.refit` derives from MLPerf's published results."""

from functools import cache
from pathlib import Path

import msgspec

from harness.plan.costs.gpus import Family
from splitserve.config.spec import Device, Scenario, Weights
from splitserve.files import read_json

FITTED_FILE = Path(__file__).with_name("fitted.json")


class Constants(msgspec.Struct, frozen=True, kw_only=True):
    """What kernel tables cannot show, because they time one kernel at a time."""

    efficiency: float  # an engine's sustained speed at arithmetic, relative to the tables'
    # Each layer of each step: small kernels, less the launches that a CUDA graph hides.
    layer_us: float
    # Each layer of a step that has prompt tokens, which cannot be replayed from a CUDA graph.
    prefill_layer_us: float
    request_ms: float  # the host's time to take a request in


# Where a fit starts from, and what it stays near where the results say little.
USUAL_CONSTANTS = Constants(efficiency=1.0, layer_us=0.0, prefill_layer_us=50.0, request_ms=0.5)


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
    constants: dict[Family, Constants]
    published: tuple[BestResult, ...]


@cache
def fitted() -> Fitted:
    return read_json(FITTED_FILE, Fitted)
