"""The document that `plan` and `sweep` print and store, and `report` and `deploy` read."""

from pathlib import Path

import msgspec

from splitserve.config.deployment import Basis, Bounds, WorkerGroup
from splitserve.config.spec import Spec
from splitserve.files import read_json, write_json

RESULTS_FILE = "results.json"


class Stages(msgspec.Struct, frozen=True, kw_only=True):
    """Where a request's time goes, on average."""

    queue_ms: float
    prefill_ms: float
    handoff_ms: float  # from the first token until decode has the KV
    decode_ms: float


class LoadPoint(msgspec.Struct, frozen=True, kw_only=True):
    """One run at one load. A latency is None where the run has none, as in Offline."""

    valid: bool
    qps: float
    tokens_per_s: float
    # Of a prediction: with step costs at the edges of the planner's out-of-sample error.
    tokens_per_s_low: float | None = None
    tokens_per_s_high: float | None = None
    concurrency: int | None = None  # of a closed loop, whose `qps` is the rate achieved
    ttft_p99_ms: float | None = None
    tpot_p99_ms: float | None = None
    ttft_mean_ms: float | None = None
    tpot_mean_ms: float | None = None
    ttft_median_ms: float | None = None
    tpot_median_ms: float | None = None
    # At the percentile of the bounds, which need not be the 99th.
    ttft_at_percentile_ms: float | None = None
    tpot_at_percentile_ms: float | None = None
    num_queries: int = 0
    stages: Stages | None = None

    @property
    def tokens_per_s_per_user(self) -> float | None:
        return 1000 / self.tpot_median_ms if self.tpot_median_ms else None


class LayoutResult(LoadPoint, frozen=True, kw_only=True):
    """A layout at its best valid rate; failing that, its nearest miss, or zeros."""

    layout: str
    basis: Basis
    limited_by: str
    groups: tuple[WorkerGroup, ...] = ()  # the settings that it ran, or would run, with
    points: tuple[LoadPoint, ...] = ()  # every rate or concurrency tried
    tokens_per_s_per_device: float | None = None
    cost_per_million_tokens: float | None = None
    share_of_limit: float | None = None
    too_close_to_call: bool = False  # against the best
    tuned: bool | None = None  # False: first-guess settings and short runs. None: not recorded
    predicted: LoadPoint | None = None  # beside a measured or emulated result
    error: str | None = None  # why it could not run
    log: str | None = None  # the log that shows the error, relative to the results


class MapCell(msgspec.Struct, frozen=True, kw_only=True):
    """The predicted winner for one prompt length and one TPOT bound."""

    prompt_tokens: int
    output_tokens: int
    tpot_ms: float
    best: str | None
    tokens_per_s: float
    aggregated_tokens_per_s: float
    too_close_to_call: bool = False


class Published(msgspec.Struct, frozen=True, kw_only=True):
    """The best MLPerf result for the same model, scenario, device and device count."""

    tokens_per_s: float
    source: str


class Results(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    basis: Basis
    best: str | None  # None when no layout is valid
    verdict: str  # the answer and its reason, in a sentence or two
    layouts: tuple[LayoutResult, ...]  # best first
    spec: Spec
    bounds: Bounds
    official: bool = False  # run with MLPerf's own model, data, bounds and length
    notes: tuple[str, ...] = ()  # warnings, and what to try when nothing is valid
    published: Published | None = None
    winner_map: tuple[MapCell, ...] = ()


def write_results(folder: Path, results: Results) -> None:
    write_json(folder / RESULTS_FILE, results)


def read_results(path: Path) -> Results:
    """Read a results file, or the one in a folder."""
    return read_json(path / RESULTS_FILE if path.is_dir() else path, Results)
