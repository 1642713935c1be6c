"""The rate, lengths, hit rate and latencies that a server's metrics show."""

import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import structs

from harness.models import PRESETS
from harness.workload.histogram import histogram_name
from harness.workload.metrics.engines import Subject, histogram_of, hit_rate, mean, total
from harness.workload.metrics.intervals import LEAST_S, Server, servers_of
from harness.workload.metrics.names import SERVERS, Names
from harness.workload.metrics.scrapes import (
    Counts,
    Scrape,
    dumps_in,
    is_url,
    read_dump,
    scrape,
    without_secrets,
)
from splitserve.config.spec import DEFAULT_MODEL, BackendName, Spec
from splitserve.errors import BadInput
from splitserve.hub import HUB_ID

# A URL is watched until so many requests have come, whose Poisson count is sure to 5%.
WATCH_STEP_S, _MOST_STEPS, _ENOUGH_REQUESTS = 10.0, 3, 400
_FEWEST_REQUESTS = 30  # fewer between the scrapes say less about lengths than all since the start
_LEAST_PEAK_S = 50.0  # over a shorter time, a peak is mostly chance


class Traffic(msgspec.Struct, frozen=True, kw_only=True):
    """All is measured. Rates and latencies need scrapes at two times."""

    source: str
    server: str
    backend: BackendName | None
    model: str | None
    workload: str  # its lengths and hit rate, as a value of `--workload` that needs no server
    num_requests: int
    mean_prompt_tokens: float
    mean_output_tokens: float
    cache_hit_rate: float | None
    duration_s: float | None = None
    qps: float | None = None
    peak_qps: float | None = None
    completed_qps: float | None = None
    ttft_mean_ms: float | None = None
    tpot_mean_ms: float | None = None
    notes: tuple[str, ...] = ()


def is_metrics_source(source: str) -> bool:
    return is_url(source) or bool(dumps_in(source))


def traffic_of(spec: Spec) -> Traffic | None:
    """None unless the spec's workload is metrics."""
    if not spec.workload or not is_metrics_source(spec.workload):
        return None
    models = tuple(filter(None, (spec.served_model_name, spec.model, spec.checkpoint)))
    try:
        if is_url(spec.workload):
            return _watched(spec.workload, models)
        scrapes = [each for path in dumps_in(spec.workload) for each in read_dump(path)]
        name = ",".join(Path(part).name for part in spec.workload.split(","))
        return _traffic(name, scrapes, models)
    except BadInput as error:
        raise BadInput(f"metrics {without_secrets(spec.workload):.300}: {error}") from error


def as_served(spec: Spec, traffic: Traffic) -> Spec:
    """The spec with that workload, and with the server's engine and model unless it has its own."""
    backend = spec.backend or (traffic.backend if spec.device != "cpu" else None)
    return structs.replace(
        with_model(spec, traffic.model), workload=traffic.workload, backend=backend
    )


def with_model(spec: Spec, served: str | None) -> Spec:
    """A served name is often an alias, which says nothing of the model."""
    is_known = served and (served in PRESETS or ("/" in served and HUB_ID.fullmatch(served)))
    return structs.replace(spec, model=served) if is_known and spec.model == DEFAULT_MODEL else spec


def _watched(source: str, models: tuple[str, ...]) -> Traffic:
    urls, name = re.split(r",(?=https?://)", source), without_secrets(source)
    scrapes = [*map(scrape, dict.fromkeys(urls))]
    _names_in([each.counts for each in scrapes])
    print(f"watching {name} for up to {WATCH_STEP_S * _MOST_STEPS:g} s", file=sys.stderr)
    for _ in range(_MOST_STEPS):
        time.sleep(WATCH_STEP_S)
        scrapes += map(scrape, dict.fromkeys(urls))
        traffic = _traffic(name, scrapes, models)
        if not 0 < (traffic.qps or 0) * (traffic.duration_s or 0) < _ENOUGH_REQUESTS:
            break
    return traffic


def _names_in(parts: Sequence[Counts]) -> Names:
    found = {name for counts in parts for (name, _), value in counts.items() if value}
    for names in SERVERS:
        if f"{names.prompts}_count" in found:
            return names
    raise BadInput(
        "it has no requests' lengths: give the metrics of splitserve, vLLM, SGLang (started with "
        "--enable-metrics) or Dynamo's frontend, once it has served some requests"
    )


def _traffic(source: str, scrapes: Sequence[Scrape], models: Sequence[str]) -> Traffic:
    servers = servers_of(scrapes)
    totals = [each.totals for each in servers]
    names = _names_in(totals)
    subject = Subject.of(totals, names, models)
    is_recent = (
        sum(subject.count(names.answers, each.grown) for each in servers) >= _FEWEST_REQUESTS
    )
    prefilling, generating = subject.pools(*(s.grown if is_recent else [s.totals] for s in servers))
    prompts, answers = (histogram_of(generating, name) for name in (names.prompts, names.answers))
    if all(each.is_named_prefill for each in generating):
        raise BadInput("it is of prefill workers, which see no answers: give the frontend's")
    hits = hit_rate(prefilling)
    traffic = Traffic(
        source=source,
        server=names.server,
        backend=names.backend,
        model=subject.model,
        workload=histogram_name(prompts, answers, hits or 0.0),
        num_requests=round(total(generating, f"{names.prompts}_count")),
        mean_prompt_tokens=prompts.mean,
        mean_output_tokens=answers.mean,
        cache_hit_rate=hits,
    )
    servers = [each for each in servers if subject.count(names.prompts, [each.totals])]
    if servers and all(each.duration_s >= LEAST_S for each in servers):
        traffic = _with_rates(traffic, subject, servers)
    if traffic.qps and is_recent:
        ttft_s, tpot_s = mean(generating, names.ttft), mean(generating, names.tpot)
        traffic = structs.replace(
            traffic,
            # Each pool of a split sees only its own part of the wait.
            ttft_mean_ms=1000 * ttft_s if ttft_s and not subject.is_split else None,
            tpot_mean_ms=1000 * tpot_s if tpot_s else None,
        )
    return structs.replace(traffic, notes=_notes(traffic, servers, is_recent))


def _with_rates(traffic: Traffic, subject: Subject, servers: Sequence[Server]) -> Traffic:
    def rate(server: Server) -> float:
        return subject.arrivals(server.grown) / server.duration_s

    def peak(server: Server) -> float:
        long = (each for each in server.intervals if each.duration_s >= _LEAST_PEAK_S)
        return max([rate(server), *(subject.arrivals([i.counts]) / i.duration_s for i in long)])

    answers = subject.names.answers
    return structs.replace(
        traffic,
        duration_s=max(each.duration_s for each in servers),
        qps=sum(map(rate, servers)),
        peak_qps=sum(map(peak, servers)),
        completed_qps=sum(subject.count(answers, s.grown) / s.duration_s for s in servers),
    )


def _notes(traffic: Traffic, servers: Sequence[Server], is_recent: bool) -> tuple[str, ...]:
    # A report is sent to others, who have no use for the server's folders.
    whose = f" of {re.sub('^/.*/(?=.)', '', traffic.model)}" if traffic.model else ""
    whose += f" on {len(servers)} servers" * (len(servers) > 1)
    hits = traffic.cache_hit_rate
    notes = [
        f"Measured by {traffic.server}: {traffic.num_requests:,} requests{whose} "
        f"{'between the scrapes' if is_recent else 'since the counters began'}, with means of "
        f"{traffic.mean_prompt_tokens:,.0f} prompt and {traffic.mean_output_tokens:,.0f} answer "
        f"tokens{'' if hits is None else f', and {hits:.0%} of prompt tokens cached'}."
    ]
    if traffic.qps is None or traffic.peak_qps is None:
        notes.append(
            "The rate is unknown. It takes the server's URL, or a folder with two dumps or more "
            "of each server, whose names or modification times say when they were taken."
        )
    else:
        peak = f", and {traffic.peak_qps:.3g} at the busiest" * (
            traffic.peak_qps > 1.01 * traffic.qps
        )
        notes.append(
            f"The rate was {traffic.qps:.3g} queries/s over {traffic.duration_s:,.0f} s by "
            f"{servers[0].last.clock}{peak}."
        )
    if num_restarts := sum(each.num_restarts for each in servers):
        notes.append(
            f"Counters began again in {num_restarts} of the intervals, which are left out. If the "
            "dumps are of several servers, give each server a folder."
        )
    if traffic.mean_output_tokens <= 1:
        notes.append("Every answer has one token. If this is a prefill worker, give the frontend.")
    return tuple(notes)
