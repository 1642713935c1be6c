"""`size --rates`: for each offer, what the autoscaler would do, beside a fleet that stays fixed."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import structs

from harness.autoscale import traffic as traffics
from harness.autoscale.attainment import attainment, stretches_of
from harness.autoscale.capacity import Capacity
from harness.autoscale.fixed_fleet import FixedFleet, smallest_fixed
from harness.autoscale.rates_file import has_rates, read_rates
from harness.autoscale.replay import replay
from harness.autoscale.sample import mix_of
from harness.autoscale.settings import Counts
from harness.autoscale.traffic import Rates, Traffic
from harness.autoscale.workers import Limits, autoscaling_for
from harness.models import bounds_of, with_prefix_caching
from harness.plan.costs.steady import Floats
from harness.plan.from_spec.notes import assumption_notes
from harness.plan.from_spec.questions import question_of
from harness.plan.pools import with_generating
from harness.plan.progress import Progress
from harness.plan.sizing import Supply
from harness.report.schedule import share, time_span
from harness.report.wording import money, number
from harness.results import LayoutResult, Offer, Results, Sizing
from harness.workload.context import context_of
from harness.workload.load import is_built_in, load_workload
from harness.workload.workload import Workload
from splitserve.config.deployment import PlannedLoad
from splitserve.config.layout import MAX_WORKERS, parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.host import num_usable_cores

_MOST_POINTS = 1000  # of the load that is stored for the report
_POINT_REQUESTS = 400  # on average, so that chance does not make the peak
_SHORTEST_TRACE_S = 60.0
_NO_TRAFFIC = (
    "give a rate with --qps, or traffic over time with --rates: a file with the columns "
    "start_s and requests_per_s, or a trace that has each request's time"
)


def preview(
    spec: Spec,
    path: Path | None,
    supplies: Sequence[Supply],
    least_devices: int | None,
    start_s: float | None,
    progress: Progress,
) -> Sizing:
    """The spec's `devices` is the most in the fleet, and its layout the one to start with.

    Without the `path` of some rates, its workload is the trace to follow.
    """
    if path is None and (spec.workload is None or is_built_in(spec.workload)):
        raise BadInput(_NO_TRAFFIC)
    if len(spec.layouts) > 1:
        raise BadInput("--rates takes one --layout, which the autoscaler starts with")
    spec, rates, notes = _with_traffic(spec, path)
    found, refusals = [], []
    for supply in supplies:
        progress.subject = f"previewing {supply.device}"
        limits = Limits(least_devices, _most_devices(spec, supply), start_s)
        try:
            found.append(_offer(spec, rates, supply, limits, progress))
        except BadInput as error:
            refusals.append((supply, error))
    if not found:
        raise refusals[0][1]
    wanted = bounds_of(spec).percentile / 100
    found.sort(key=lambda each: (-min(each[0].attainment or 0, wanted), each[0].cost))
    best, traffic = found[0]
    load = _load_over_time(traffic)
    offers = [offer for offer, _ in found]
    offers += [Offer(device=s.device, price=s.price, error=str(error)) for s, error in refusals]
    assert best.plan
    return Sizing(
        best=best.device,
        verdict=_verdict(best, traffic.duration_s, wanted),
        qps=max(qps for _, qps in load),
        spare=0,
        offers=tuple(offers),
        bounds=bounds_of(spec),
        notes=(*notes, *best.plan.notes),
        duration_s=traffic.duration_s,
        load=load,
    )


def _with_traffic(spec: Spec, path: Path | None) -> tuple[Spec, Rates | None, list[str]]:
    """Without rates, the spec's workload is the trace."""
    if path is None:
        return spec, None, []
    if not has_rates(path):
        if spec.workload not in (None, str(path)):
            raise BadInput(
                f"--rates {path} has no column requests_per_s. If it is a trace, which has "
                "its own lengths, leave out --workload"
            )
        return structs.replace(spec, workload=str(path)), None, []
    rates, notes = read_rates(path), ["Arrivals are Poisson, at the file's rates."]
    if rates.prompts is not None and rates.answers is not None:
        _check_lengths(rates, context_of(spec).num_tokens)
        if not spec.workload:
            # From the first row alone: the autoscaler is set up before it has seen any other.
            spec = structs.replace(spec, workload=_made_up(spec, rates.prompts, rates.answers))
            notes.append(
                "The lengths' spread is made up, evenly around each mean: --workload gives yours."
            )
    return spec, rates, notes


def _made_up(spec: Spec, *means: Floats) -> str:
    """From half to one and a half times each first mean, or as near as the context allows."""
    firsts = [round(each[0]) for each in means]
    spread = min(0.5, context_of(spec).num_tokens / sum(firsts) - 1)
    return ":".join(f"{n - int(n * spread)}-{n + int(n * spread)}" for n in firsts)


def _most_devices(spec: Spec, supply: Supply) -> int:
    most = min(supply.most, spec.devices or math.inf)
    is_this_machine = supply.device == "cpu" and math.isinf(most)
    return num_usable_cores() if is_this_machine else int(min(most, MAX_WORKERS))


def _offer(
    spec: Spec, rates: Rates | None, supply: Supply, limits: Limits, progress: Progress
) -> tuple[Offer, Traffic]:
    most = limits.most_devices
    spec = structs.replace(spec, device=supply.device, devices=most, gpus={}, price=supply.price)
    workload, first = load_workload(spec), next(map(parse_layout, spec.layouts), None)
    if rates is None:
        _check_trace(workload)
    capacity = Capacity(settings := autoscaling_for(spec, workload, first, limits, progress))
    if rates is None:
        traffic = traffics.of_trace(workload, settings.tick_s, settings.max_seq_len)
    else:
        _check_lengths(rates, settings.max_seq_len)
        sample, longest = capacity.workload, settings.max_seq_len
        traffic = traffics.at_rates(rates, sample, settings.tick_s, longest, spec.seed)
    if not traffic.arrivals.any():
        raise BadInput("the rates are so low that no request arrives")
    progress.stage = "following the traffic"
    followed = replay(capacity, traffic, Counts.of(first) if first else None)
    progress.stage = "simulating the schedule"
    stretches = stretches_of(capacity, traffic, followed.ready)
    within = attainment(capacity, traffic, stretches, followed.ready[stretches.firsts])
    progress.stage = "finding the smallest fixed fleet"
    fixed = smallest_fixed(capacity, traffic)
    devices, cost = settings.num_devices(fixed.counts), followed.gpu_hours * supply.price
    holds = fixed.attainment >= settings.bounds.percentile / 100
    peak_devices = max(devices, *(step.devices for step in followed.schedule))
    spec = structs.replace(spec, devices=peak_devices)
    plan = _plan(spec, workload, capacity, fixed)
    offer = Offer(
        device=supply.device,
        price=supply.price,
        layout=plan.best,
        replicas=1,
        devices=devices,
        qps=plan.layouts[0].qps,
        price_per_hour=round(devices * supply.price, 6),
        cost_per_million_tokens=1e6 * cost / float(traffic.answer_tokens.sum()),
        plan=plan,
        gpu_hours=followed.gpu_hours,
        cost=cost,
        attainment=within,
        fixed_gpu_hours=devices * traffic.duration_s / 3600 if holds else None,
        fixed_attainment=fixed.attainment,
        start_s=settings.start_s,
        min_devices=settings.least_devices,
        schedule=followed.schedule,
    )
    return offer, traffic


def _check_lengths(rates: Rates, max_seq_len: int) -> None:
    """Only the tail of a spread may be cut to fit."""
    means = [each for each in (rates.prompts, rates.answers) if each is not None]
    if means and (longest := np.sum(means, axis=0).max()) > max_seq_len:
        raise BadInput(
            f"--rates has requests of {longest:,.0f} tokens on average, and a worker takes "
            f"{max_seq_len:,}: see --max-seq-len"
        )


def _check_trace(workload: Workload) -> None:
    if workload.arrivals_s is None:
        raise BadInput(_NO_TRAFFIC)
    if workload.arrivals_s[-1] < _SHORTEST_TRACE_S:
        raise BadInput(
            f"the trace lasts only {workload.arrivals_s[-1]:.3g} s: check the unit of its times, "
            "or size a fleet for its peak with --qps"
        )


def _plan(spec: Spec, workload: Workload, capacity: Capacity, fixed: FixedFleet) -> Results:
    """Of the fixed fleet, at the workload's own lengths, for `deploy --from`."""
    settings, mix = capacity.settings, mix_of(capacity.workload)
    layout, qps = str(settings.layout(fixed.counts)), capacity.qps(fixed.counts, mix)
    planned = PlannedLoad(qps=qps, prompt_tokens=mix.prompt, answer_tokens=mix.answer)
    row = LayoutResult(
        layout=layout,
        basis="predicted",
        valid=fixed.attainment >= settings.bounds.percentile / 100,
        qps=qps,
        tokens_per_s=qps * mix.answer,
        limited_by=f"{share(fixed.attainment)} of the traffic is within the bounds",
        groups=with_generating(settings.running(fixed.counts), admission=planned),
    )
    note = (
        f"Workers start in {settings.start_s:g} s (--start-s). Both fleets are at the planner's "
        "step times, not at the low end of its range: slower workers make both larger."
    )
    return Results(
        basis="predicted",
        best=layout,
        verdict=f"{layout} is the fixed fleet: {row.limited_by}.",
        layouts=(row,),
        spec=structs.replace(with_prefix_caching(spec), layouts=(layout,)),
        bounds=settings.bounds,
        notes=(
            note,
            *assumption_notes(spec, question_of(spec, capacity.workload)),
            *(note for note in workload.notes if "clock stretched" not in note),  # not here
        ),
    )


def _load_over_time(traffic: Traffic) -> tuple[tuple[float, float], ...]:
    arrivals = traffic.arrivals
    size = max(len(arrivals) / _MOST_POINTS, _POINT_REQUESTS / arrivals.mean())
    parts = np.array_split(arrivals, max(int(len(arrivals) / max(size, 1)), 1))
    starts_s = traffic.tick_s * np.cumsum([0, *map(len, parts[:-1])])
    rates = (round(float(part.mean()) / traffic.tick_s, 6) for part in parts)
    return tuple(zip(starts_s.tolist(), rates, strict=True))


def _verdict(offer: Offer, duration_s: float, wanted: float) -> str:
    assert offer.gpu_hours and offer.attainment is not None
    sizes = [step.devices for step in offer.schedule]
    span = f"{min(sizes)} to {max(sizes)}" if min(sizes) < max(sizes) else str(sizes[0])
    words = (
        f"Over {time_span(duration_s)} the autoscaler would use {span} {offer.device}, and "
        f"{number(offer.gpu_hours)} device-hours that cost {money(offer.cost)}. "
        f"{share(offer.attainment)} of the requests would be within the bounds"
    )
    if offer.attainment < wanted:
        words += f", which misses the {share(wanted)} asked for"
    if offer.fixed_gpu_hours is None:
        return f"{words}. No fixed fleet within the limits holds the percentile."
    ratio = offer.gpu_hours / offer.fixed_gpu_hours
    words += f". That is {ratio:.2f} times the device-hours of the smallest fixed fleet that holds "
    words += f"the percentile, {offer.layout}."
    if ratio >= 1:
        return f"{words} Autoscaling saves nothing here."
    if offer.attainment < wanted:
        return f"{words} Quicker starts or --min-devices may close the gap."
    return words
