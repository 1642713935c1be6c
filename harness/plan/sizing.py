"""From a rate and some offers of devices to the cheapest fleet."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from msgspec import structs

from harness.models import bounds_of, weights_of
from harness.plan.api import device_count, with_usual_length
from harness.plan.costs.calibration import Calibration
from harness.plan.explain.nearest_bounds import nearest_bounds
from harness.plan.from_spec.checks import MAX_DEVICES, check_load, check_settings, named_layouts
from harness.plan.from_spec.nearest_fit import smallest_worker_words
from harness.plan.from_spec.questions import question_of
from harness.plan.planning import answer_at_most_load, results_of
from harness.plan.progress import Progress, in_parallel
from harness.plan.search.best_first import Found, Search
from harness.plan.search.candidates import Candidates
from harness.plan.search.estimates import PoolEstimates
from harness.plan.search.objectives import MOST_REPLICAS, LeastCost
from harness.plan.search.trials import Trials
from harness.results import Fleet, Offer, Sizing
from harness.workload.load import load_workload
from harness.workload.workload import Workload
from splitserve.config.spec import Device, Spec
from splitserve.errors import BadInput
from splitserve.files import read_json

_MOST_TUNED = 60


def size_fleet(
    spec: Spec, qps: float, prices: Mapping[Device, float], spare: int, progress: Progress
) -> Sizing:
    """The spec's `devices` is the most in a replica, and its `layouts` the only candidates."""
    if spec.concurrency:
        raise BadInput("a fleet is sized for a rate: leave out concurrency")
    check_load(structs.replace(spec, scenario="server"), qps)
    specs = [_offer_spec(spec, device, price) for device, price in prices.items()]
    # The lengths of MLPerf's answers depend on the precision, which may depend on the device.
    by_weights = {weights_of(each): each for each in specs}
    workloads = {weights: load_workload(each) for weights, each in by_weights.items()}

    def offer(each: Spec) -> Offer | BadInput:
        try:
            return _offer(each, workloads[weights_of(each)], qps, spare, progress)
        except BadInput as error:
            return error

    found = in_parallel(offer, specs)
    refusals = [each for each in found if isinstance(each, BadInput)]
    if len(refusals) == len(found):
        raise refusals[0]
    offers = [
        each if isinstance(each, Offer) else Offer(device=device, price=price, error=str(each))
        for each, (device, price) in zip(found, prices.items(), strict=True)
    ]
    offers.sort(key=lambda each: (each.layout is None, each.price_per_hour or 0))
    plans = (each.plan for each in offers if each.plan)
    return Sizing(
        best=offers[0].device if offers[0].layout else None,
        verdict=_verdict(offers, qps, spare),
        qps=qps,
        spare=spare,
        offers=tuple(offers),
        bounds=bounds_of(spec),
        notes=next(plans).notes if offers[0].plan else (),
    )


def _offer_spec(spec: Spec, device: Device, price: float) -> Spec:
    """A calibration corrects only the offer of its own device."""
    calibration = spec.calibration
    if calibration and read_json(Path(calibration).expanduser(), Calibration).device != device:
        calibration = None
    changed = structs.replace(spec, device=device, price=price, calibration=calibration, replicas=1)
    return with_usual_length(changed)


def _offer(spec: Spec, workload: Workload, qps: float, spare: int, progress: Progress) -> Offer:
    """Raises BadInput if this device cannot be planned for at all."""
    assert spec.price is not None
    most_devices = device_count(spec) if spec.devices or spec.device == "cpu" else MAX_DEVICES
    named = named_layouts(spec, most_devices)
    question = question_of(spec, workload)
    check_settings(spec)
    trials, none = Trials(question, progress), Offer(device=spec.device, price=spec.price)
    candidates = Candidates.of(question, named)
    if not named:
        candidates = Candidates.within(question, trials.chooser.fitting_shapes, [most_devices])
    if not len(candidates):
        reason = f"{spec.model} fits no replica: {smallest_worker_words(spec, workload)}"
        return structs.replace(none, error=reason)
    objective = LeastCost(qps, (spec.price,), (np.inf,), (1,), spare)
    estimates = PoolEstimates(trials, question.edges[1])
    unsplit, split = (
        Search(trials, estimates, candidates.where(mask), objective, _MOST_TUNED)
        for mask in (candidates.kinds == 0, candidates.kinds > 0)
    )
    aggregated = unsplit.best()
    best = split.best(aggregated.cost if aggregated else np.inf) or aggregated
    if best is None:
        return structs.replace(none, error=_why_none(trials, candidates, qps))

    fleet = _fleet(trials, objective, best)
    baseline = aggregated and _fleet(trials, objective, aggregated)
    one = structs.replace(
        spec, layouts=(fleet.layout,), devices=best.layout.num_devices, replicas=fleet.replicas
    )
    return structs.replace(
        none,
        **structs.asdict(fleet),
        aggregated=baseline,
        saving=1 - fleet.price_per_hour / baseline.price_per_hour if baseline else None,
        plan=results_of(answer_at_most_load(trials, [best.layout], spec.price), one, question),
    )


def _fleet(trials: Trials, objective: LeastCost, found: Found) -> Fleet:
    devices = Candidates.of(trials.question, [found.layout]).devices
    replicas = int(objective.replicas(devices, np.array([found.qps]), objective.spare)[0])
    price_per_hour = round(replicas * float(devices[0] @ objective.prices), 6)
    tokens_per_s = objective.qps * (trials.load.request.decodes + 1)
    return Fleet(
        layout=str(found.layout),
        replicas=replicas,
        devices=replicas * found.layout.num_devices,
        qps=(replicas - objective.spare) * found.qps,
        price_per_hour=price_per_hour,
        cost_per_million_tokens=price_per_hour * 1e6 / (3600 * tokens_per_s),
    )


def _why_none(trials: Trials, candidates: Candidates, qps: float) -> str:
    if advice := nearest_bounds(trials, candidates, trials.question.edges[1]):
        return f"no layout meets the bounds at the low end of the range. {advice[0].rstrip('.')}"
    return f"no fleet of up to {MOST_REPLICAS:,} replicas was found for {qps:g} queries/s"


def _verdict(offers: list[Offer], qps: float, spare: int) -> str:
    best, *others = offers
    if best.layout is None or best.price_per_hour is None:
        return f"No offer serves {qps:g} queries/s within the bounds."
    spares = f" ({spare} spare)" * bool(spare)
    words = (
        f"The cheapest fleet for {qps:g} queries/s is {best.replicas} x {best.layout}{spares} on "
        f"{best.devices} x {best.device}, at {best.price_per_hour:,.2f} an hour."
    )
    if best.aggregated is None:
        words += " No aggregated fleet was found that meets the bounds."
    elif best.aggregated.layout == best.layout:
        words += " Splitting saves nothing."
    elif best.saving is not None and best.saving > 0:
        words += f" That is {best.saving:.0%} less than not splitting."
    if others and (next_price := others[0].price_per_hour):
        words += f" The next offer, {others[0].device}, costs {next_price:,.2f}."
    return words
