"""From a rate and some offers of devices to the cheapest fleet."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import structs

from harness.models import bounds_of, weights_of
from harness.plan.answers import best_rate_answer, results_of
from harness.plan.api import device_count, with_usual_length
from harness.plan.checks import MAX_DEVICES, check_load, check_settings, named_layouts
from harness.plan.costs.calibration import Calibration
from harness.plan.costs.machines import machine_for
from harness.plan.explain.nearest_bounds import nearest_bounds
from harness.plan.explain.nearest_fit import smallest_worker_words
from harness.plan.parallel import in_parallel
from harness.plan.progress import Progress
from harness.plan.search.fleet import MOST_REPLICAS, FleetSearch, Replicated, smallest_layouts
from harness.plan.search.layout_search import LayoutSearch
from harness.plan.search.runs import Runs
from harness.plan.search.settings import Sizer
from harness.results import Fleet, Offer, Sizing
from harness.workload.load import load_workload
from harness.workload.workload import Workload
from splitserve.config.layout import Layout
from splitserve.config.spec import Device, Spec
from splitserve.errors import BadInput
from splitserve.files import read_json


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
    machine = machine_for(spec)
    check_settings(spec)
    search = LayoutSearch(Runs(spec, workload), Sizer(spec, machine, workload), progress)
    fleets, none = FleetSearch(search, qps, progress), Offer(device=spec.device, price=spec.price)
    layouts = named or list(smallest_layouts(search, most_devices))
    if not layouts:
        reason = f"{spec.model} fits no replica: {smallest_worker_words(spec, workload)}"
        return structs.replace(none, error=reason)
    unsplit = [layout for layout in layouts if layout.prefill is None]
    if named:
        aggregated, best = _cheapest_named(fleets, unsplit), _cheapest_named(fleets, named)
    else:
        aggregated = fleets.cheapest(unsplit, most_devices, None)
        best = fleets.cheapest([each for each in layouts if each.prefill], most_devices, aggregated)
    if best is None:
        return structs.replace(none, error=_why_none(search, layouts, qps))
    if best.replicas + spare > MOST_REPLICAS:
        return structs.replace(none, error=f"with spares it needs over {MOST_REPLICAS} replicas")

    fleet = _fleet(fleets, search.runs, best, qps, spare)
    baseline = aggregated and _fleet(fleets, search.runs, aggregated, qps, spare)
    one = structs.replace(
        spec, layouts=(fleet.layout,), devices=best.layout.num_devices, replicas=fleet.replicas
    )
    return structs.replace(
        none,
        **structs.asdict(fleet),
        aggregated=baseline,
        saving=1 - fleet.price_per_hour / baseline.price_per_hour if baseline else None,
        plan=results_of(best_rate_answer(search, [best.layout]), one, machine, workload),
    )


def _cheapest_named(fleets: FleetSearch, layouts: list[Layout]) -> Replicated | None:
    found = (each for each in map(fleets.replicated, layouts) if each)
    return min(found, key=lambda each: (each.num_devices, bool(each.layout.prefill)), default=None)


def _fleet(fleets: FleetSearch, runs: Runs, chosen: Replicated, qps: float, spare: int) -> Fleet:
    replicas = chosen.replicas + spare
    devices = replicas * chosen.layout.num_devices
    price_per_hour = round(devices * (runs.spec.price or 0), 6)
    return Fleet(
        layout=str(chosen.layout),
        replicas=replicas,
        devices=devices,
        qps=chosen.replicas * fleets.low_qps(chosen.layout),
        price_per_hour=price_per_hour,
        cost_per_million_tokens=price_per_hour * 1e6 / (3600 * qps * (runs.shape.decodes + 1)),
    )


def _why_none(search: LayoutSearch, layouts: list[Layout], qps: float) -> str:
    if advice := nearest_bounds(search.runs, search.sizer, layouts, search.sizer.machine.edges[1]):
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
