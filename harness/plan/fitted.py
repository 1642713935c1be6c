"""What `python -m harness.plan.refit` derives from MLPerf's published results."""

from functools import cache
from pathlib import Path

import msgspec

from harness.plan.gpus import Family
from splitserve.files import read_json
from splitserve.spec import Device, Scenario, Weights

FITTED_FILE = Path(__file__).with_name("fitted.json")


class Constants(msgspec.Struct, frozen=True, kw_only=True):
    """What kernel tables cannot show, because they time one kernel at a time on a cool GPU."""

    efficiency: float  # sustained speed, as a share of the tables'
    layer_us: float  # each layer of each step: small kernels, and the gaps between kernels
    request_ms: float  # the host's time to take a request in
    unhidden: float = 0.0
    mixed_layer_us: float = 0.0
    decode_us: float = 0.0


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
