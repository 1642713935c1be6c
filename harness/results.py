"""The documents that `plan`, `sweep` and `size` print and store, and `report` and `deploy` read."""

from pathlib import Path

import msgspec

from harness.models import with_prefix_caching
from splitserve.config.deployment import Basis, Bounds, WorkerGroup
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import read_json, to_json
from splitserve.output_folder import OutputFolder

RESULTS_FILE, PAGE_FILE = "results.json", "report.html"
REPORT_FILES = (PAGE_FILE, "layouts.csv", "points.csv", "winner_map.csv")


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
    sessions: int | None = None  # open at once, whose `qps` is also the rate achieved
    # Of a prediction of the most sessions: as the range of `tokens_per_s`.
    sessions_low: int | None = None
    sessions_high: int | None = None
    ttft_p99_ms: float | None = None
    tpot_p99_ms: float | None = None
    ttft_mean_ms: float | None = None
    tpot_mean_ms: float | None = None
    ttft_median_ms: float | None = None
    tpot_median_ms: float | None = None
    # At the percentile of the bounds, which need not be the 99th.
    ttft_at_percentile_ms: float | None = None
    tpot_at_percentile_ms: float | None = None
    # The share of the prompts' tokens that were not computed. None with prefix caching off.
    cache_hit_rate: float | None = None
    # The part of that share which was loaded from host memory. None without such a tier.
    host_hit_rate: float | None = None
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
    # Of a prediction on GPUs: for each kind of layer, its time is from "tables" or by "roofline".
    priced_by: dict[str, str] = {}
    predicted: LoadPoint | None = None  # beside a measured or emulated result
    # Of a sweep's winner: its last run with the settings that `deploy` writes, admission included.
    confirmed: LoadPoint | None = None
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


class WithoutCache(msgspec.Struct, frozen=True, kw_only=True):
    """The predicted winner with prefix caching off, from short runs."""

    best: str | None
    tokens_per_s: float
    changes_best: bool  # by more than the planner's error, with the cache or without it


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
    # If the range leaves the winner, or whether to split, open: the layouts to sweep.
    contenders: tuple[str, ...] = ()
    without_cache: WithoutCache | None = None  # of a plan of several layouts whose best has hits


class Fleet(msgspec.Struct, frozen=True, kw_only=True):
    """Replicas of one layout. Counts and prices include the spares, and rates leave them out."""

    layout: str
    replicas: int
    devices: int
    qps: float  # within the bounds, at the low end of the range
    sessions: int | None = None  # that send that rate
    price_per_hour: float
    cost_per_million_tokens: float  # at the rate asked for


class ScheduleStep(msgspec.Struct, frozen=True, kw_only=True):
    """The workers that are paid for from `start_s` on, with those that start or drain."""

    start_s: float
    layout: str
    devices: int
    reason: str


class Offer(msgspec.Struct, frozen=True, kw_only=True):
    """The cheapest fleet of some devices, with `Fleet`'s fields; None where there is none.

    For traffic over time, that is the fixed fleet, but the cost of tokens is the autoscaler's.
    """

    device: str  # one kind, or those of a mixed fleet, as in h100+h200
    price: float  # of one device for one hour; in a mixed fleet, the mean
    layout: str | None = None
    replicas: int | None = None
    devices: int | None = None
    qps: float | None = None
    sessions: int | None = None
    price_per_hour: float | None = None
    cost_per_million_tokens: float | None = None
    aggregated: Fleet | None = None  # the cheapest that does not split
    saving: float | None = None  # as a share of that fleet's price
    error: str | None = None  # why there is no fleet
    plan: Results | None = None  # of one replica; its spec has the number of replicas
    # For traffic over time: what the autoscaler would do, and the share within both bounds.
    gpu_hours: float | None = None
    cost: float | None = None
    attainment: float | None = None
    fixed_gpu_hours: float | None = None  # None if no fixed fleet holds the percentile
    fixed_attainment: float | None = None
    start_s: float | None = None  # of a worker
    min_devices: int | None = None
    schedule: tuple[ScheduleStep, ...] = ()


class Sizing(msgspec.Struct, frozen=True, kw_only=True):
    """What `size` prints and stores."""

    format: int = 1
    basis: Basis = "predicted"
    best: str | None  # None when no offer meets the bounds
    verdict: str
    qps: float
    sessions: int | None = None  # if asked for; `qps` is then what they send to the cheapest fleet
    spare: int
    offers: tuple[Offer, ...]  # cheapest first
    bounds: Bounds
    notes: tuple[str, ...] = ()
    # Of traffic over time, whose peak `qps` is. `load` has the mean rate from each time on.
    duration_s: float | None = None
    load: tuple[tuple[float, float], ...] = ()


class _Outline(msgspec.Struct):
    """Enough of a document to tell `Sizing` from `Results`."""

    basis: Basis
    offers: list[msgspec.Raw] | None = None


def command_of(file: Path) -> str:
    """The command whose results these are."""
    outline = read_json(file, _Outline)
    if outline.offers is not None:
        return "size"
    return "plan" if outline.basis == "predicted" else "sweep"


def results_folder(folder: Path, command: str) -> OutputFolder:
    """The `--out` of `plan` or `size`, checked."""
    out = OutputFolder(folder, command)
    adopt = out.predates_record(RESULTS_FILE, lambda file: command_of(file) == command)
    out.check((RESULTS_FILE, *REPORT_FILES), adopt=adopt)
    return out


def store_results(out: OutputFolder, results: Results | Sizing) -> None:
    """A report of the earlier results goes first, so that it never stands beside these."""
    for name in REPORT_FILES:
        out.remove(name)
    out.write(RESULTS_FILE, to_json(results))


def read_results(path: Path, device: str | None = None) -> Results:
    """Read a results file, or the one in a folder.

    Of a sizing, this is the plan of one replica of `device`'s fleet, or else of the cheapest.
    """
    results = _read_results(_results_file(path), device)
    return msgspec.structs.replace(results, spec=with_prefix_caching(results.spec, default=False))


def read_sizing(path: Path) -> Sizing | None:
    """Read a results file, or the one in a folder. None unless `size` wrote it."""
    file = _results_file(path)
    return read_json(file, Sizing) if command_of(file) == "size" else None


def _results_file(path: Path) -> Path:
    return path / RESULTS_FILE if path.is_dir() else path


def _read_results(file: Path, device: str | None) -> Results:
    if (sizing := read_sizing(file)) is None:
        return read_json(file, Results)
    offers = sizing.offers
    kinds = device and sorted(device.split("+"))
    offer = next((each for each in offers if kinds in (None, sorted(each.device.split("+")))), None)
    if offer is None:
        names = ", ".join(each.device for each in offers)
        raise BadInput(f"{file} has no offer of {device}, only of {names}")
    if offer.plan is None:
        raise BadInput(f"{file} has no fleet of {offer.device}: {offer.error}")
    return offer.plan
