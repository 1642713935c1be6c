"""A user's own measurements: a sweep's or a bench's, LoadGen's or another client's, or metrics."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from deploy.backends import backend_of
from harness.mlperf.logs import DETAIL_FILE, SUMMARY_FILE, Summary, read_summary
from harness.mlperf.records import PERFORMANCE_FILE, Performance
from harness.mlperf.rules import OFFICIAL_DURATION_S
from harness.plan.calibrate.client_runs import AIPERF_FILE, ClientRun, read_client_runs
from harness.results import RESULTS_FILE, LoadPoint, read_results
from harness.workload.metrics.scrapes import without_secrets
from harness.workload.metrics.traffic import as_served, is_metrics_source, traffic_of, with_model
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Layout, parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import read_json

# The spec that a file was measured under, if it names one, with the user's flags laid over it.
Override = Callable[[Spec | None], Spec]

_MOST_POINTS = 4
_BRACKET = 1.3  # an invalid rate this near above the best valid one shows that it is the limit


@dataclass(frozen=True)
class Measurement:
    """The finished runs of one layout."""

    source: str
    spec: Spec
    layout: Layout
    points: tuple[LoadPoint, ...]
    groups: tuple[WorkerGroup, ...] = ()  # one for each pool; none if only the spec says
    found_limit: bool = False  # a rate a little above the best valid one was invalid
    tokens_per_sample: float | None = None
    is_emulated: bool = False


def read_measurements(sources: Sequence[str], override: Override) -> list[Measurement]:
    """Dumps that are named one by one are of one stretch of time, as those in a folder are."""
    sources = list(dict.fromkeys(sources))
    dumps = [each for each in sources if os.path.isfile(each) and is_metrics_source(each)]
    sources = [each for each in sources if each not in dumps] + [",".join(dumps)] * bool(dumps)
    found = []
    for source in sources:
        if is_metrics_source(source):
            found.append(_of_metrics(source, override(None)))
        else:
            found += _of_file(Path(source), override)
    return found


def _of_file(path: Path, override: Override) -> list[Measurement]:
    if path.is_dir():
        names = (RESULTS_FILE, PERFORMANCE_FILE, SUMMARY_FILE, DETAIL_FILE, AIPERF_FILE)
        inside = next((path / name for name in names if (path / name).is_file()), None)
        if inside is None:
            raise BadInput(f"{path} holds none of {', '.join(names)}")
        path = inside
    if path.name == PERFORMANCE_FILE:
        found = [_of_bench(path, override)]
    elif runs := read_client_runs(path):
        found = [_of_client(path, run, override(None)) for run in runs]
    elif path.suffix.lower() == ".json":
        found = _of_sweep(path, override)
    else:
        found = [_of_log(path, read_summary(path), override(None))]
    if not any(each.points for each in found):
        raise BadInput(f"{path} has no valid run to learn from")
    return [each for each in found if each.points]


def _of_sweep(path: Path, override: Override) -> list[Measurement]:
    results = read_results(path)
    if results.basis == "predicted":
        raise BadInput(f"{path} is a plan: calibrate needs a sweep's results, or LoadGen's logs")
    spec = override(results.spec)
    return [
        Measurement(
            source=str(path),
            spec=spec,
            layout=parse_layout(result.layout),
            points=_telling(result.points or (result,)),
            groups=result.groups,
            found_limit=_found_limit(result.points),
            is_emulated=results.basis == "emulated",
        )
        for result in results.layouts
    ]


def _of_bench(path: Path, override: Override) -> Measurement:
    record = read_json(path, Performance)
    layouts = (record.layout,) if record.layout else record.spec.layouts
    spec = override(structs.replace(record.spec, layouts=layouts))
    points = record.trials or (record,)
    return Measurement(
        source=str(path),
        spec=spec,
        layout=_one_layout(path, spec),
        points=_telling(points),
        found_limit=_found_limit(points),
        is_emulated=record.basis == "emulated",
    )


def _of_log(path: Path, log: Summary, spec: Spec) -> Measurement:
    """An INVALID run that finished says as much about latency as a valid one."""
    spec = structs.replace(spec, min_duration_s=log.min_duration_s or None)
    if log.ttft is None or log.tpot is None:
        spec = structs.replace(spec, scenario="offline")
        point = LoadPoint(valid=True, qps=log.completed_qps, tokens_per_s=log.tokens_per_s)
    else:
        spec = structs.replace(
            spec,
            scenario="server",
            ttft_ms=log.ttft_bound_ms or None,
            tpot_ms=log.tpot_bound_ms or None,
        )
        point = LoadPoint(
            valid=log.valid,
            qps=log.scheduled_qps or log.target_qps,
            tokens_per_s=log.tokens_per_s,
            ttft_mean_ms=log.ttft.mean_ms,
            tpot_mean_ms=log.tpot.mean_ms,
        )
    return Measurement(
        source=str(path),
        spec=spec,
        layout=_one_layout(path, spec),
        points=(point,) if point.qps > 0 and point.tokens_per_s > 0 else (),
        tokens_per_sample=log.tokens_per_sample,
    )


def _of_client(path: Path, run: ClientRun, spec: Spec) -> Measurement:
    """Such a run has no verdict, so it says nothing of the highest valid rate."""
    lengths = f"{max(round(run.prompt_tokens), 1)}:{max(round(run.output_tokens), 1)}"
    spec = structs.replace(
        with_model(spec, run.model),
        workload=spec.workload or lengths,
        scenario="offline" if run.is_all_at_once else "server",
        min_queries=run.num_requests,
    )
    return Measurement(
        source=str(path),
        spec=spec,
        layout=_one_layout(path, spec),
        points=(run.point,),
        tokens_per_sample=run.output_tokens,
        is_emulated=not backend_of(spec).runs_model,
    )


def _of_metrics(source: str, spec: Spec) -> Measurement:
    layout = _one_layout(without_secrets(source), spec)
    traffic = traffic_of(structs.replace(spec, workload=source))
    assert traffic
    if not (traffic.completed_qps and (traffic.ttft_mean_ms or traffic.tpot_mean_ms)):
        raise BadInput(
            f"{traffic.source} shows no latencies at a known rate: give a busy server's URL, or "
            "dumps from two times with 30 requests or more between them"
        )
    point = LoadPoint(
        valid=False,  # which makes no claim about the highest valid rate
        qps=traffic.completed_qps,
        tokens_per_s=traffic.completed_qps * traffic.mean_output_tokens,
        ttft_mean_ms=traffic.ttft_mean_ms,
        tpot_mean_ms=traffic.tpot_mean_ms,
    )
    spec = structs.replace(
        as_served(spec, traffic),
        workload=spec.workload or traffic.workload,
        scenario="server",
        min_duration_s=min(traffic.duration_s or 0, OFFICIAL_DURATION_S),
    )
    return Measurement(
        source=traffic.source,
        spec=spec,
        layout=layout,
        points=(point,),
        tokens_per_sample=traffic.mean_output_tokens,
        is_emulated=not backend_of(spec).runs_model,
    )


def _one_layout(path: Path | str, spec: Spec) -> Layout:
    if len(spec.layouts) != 1:
        raise BadInput(
            f"{path} does not say what served it: give one --layout, with the --model, --device "
            "and --workload that ran"
        )
    return parse_layout(spec.layouts[0])


def _telling(points: tuple[LoadPoint, ...]) -> tuple[LoadPoint, ...]:
    """The lightest and the heaviest finished runs.

    An invalid run at a rate may have been stopped early. A closed loop always runs to its end.
    """
    finished = (each for each in points if each.valid or each.concurrency)
    valid = [each for each in finished if each.qps > 0 and each.tokens_per_s > 0]
    valid.sort(key=lambda each: each.qps)
    return tuple(valid[:1] + valid[1:][1 - _MOST_POINTS :])


def _found_limit(points: tuple[LoadPoint, ...]) -> bool:
    best = max((each.sessions or each.qps for each in points if each.valid), default=0.0)
    return any(best < (each.sessions or each.qps) <= _BRACKET * best for each in points)
