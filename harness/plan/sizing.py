"""From a rate and some offers of devices to the cheapest fleet."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import structs

from harness.gpus import device_count, devices_of
from harness.mlperf.rules import check_sessions
from harness.models import bounds_of, kv_dtype_of, weights_of
from harness.plan.api import with_usual_length
from harness.plan.costs.calibration import Calibration
from harness.plan.explain.nearest_bounds import nearest_bounds
from harness.plan.explain.verdict import of_offers
from harness.plan.from_spec.checks import MAX_DEVICES, check_load, check_settings, named_layouts
from harness.plan.from_spec.nearest_fit import smallest_worker_words
from harness.plan.from_spec.questions import question_of
from harness.plan.loads.sessions import Sessions
from harness.plan.planning import answer_at_most_load, results_of
from harness.plan.progress import Progress, in_parallel
from harness.plan.search.best_first import Found
from harness.plan.search.candidates import Candidates
from harness.plan.search.estimates import Memo, PoolEstimates
from harness.plan.search.least_cost import MOST_REPLICAS, LeastCost, cheapest, replica_layouts
from harness.plan.search.trials import Trials
from harness.results import Fleet, Offer, Sizing
from harness.workload.load import load_workload
from harness.workload.workload import Workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Device, Spec
from splitserve.config.worker_shape import gpus_per_machine
from splitserve.errors import BadInput
from splitserve.files import read_json


@dataclass(frozen=True)
class Supply:
    """What is on offer of one kind of device."""

    device: Device
    price: float  # of one for one hour
    most: float = math.inf


@dataclass(frozen=True)
class Order:
    qps: float | None  # at the peak. Without it, the fleet is for the spec's `sessions`.
    supplies: tuple[Supply, ...]
    spare: int = 0
    whole_machines: bool = False


def size_fleet(spec: Spec, order: Order, progress: Progress) -> Sizing:
    """The spec's `devices` is the most in a replica, and its `layouts` the only candidates."""
    if spec.concurrency:
        raise BadInput("a fleet is sized for a rate: leave out concurrency")
    check_load(structs.replace(spec, scenario="server", gpus={}), order.qps)
    offered = {each.device for each in order.supplies}
    for layout in map(parse_layout, spec.layouts):
        kinds = {pool.device for pool in layout.pools}
        if kinds != {None} and not kinds <= offered:
            raise BadInput(f"layout {layout}: name a GPU that is on offer for each pool, or none")
    buyer = _Buyer(spec, order, progress)
    offers = in_parallel(lambda supply: buyer.offer([supply], math.inf), order.supplies)
    least = min(each.price_per_hour or math.inf for each in offers)
    pairs = itertools.combinations((each for each in order.supplies if each.device != "cpu"), 2)
    mixed = min(in_parallel(lambda pair: buyer.offer(pair, least), pairs), key=_price, default=None)
    if mixed and _price(mixed) < least:
        offers.append(_beside(mixed, _cheapest_unsplit(offers)))
    elif len(buyer.refusals) == len(offers):
        raise buyer.refusals[order.supplies[0].device]
    offers.sort(key=_price)
    best, asked = offers[0], order.qps or spec.sessions or 0
    unit = "queries/s" if order.qps else "sessions"
    has_both_kinds = len({parse_layout(each).prefill is None for each in spec.layouts}) != 1
    return Sizing(
        best=best.device if best.plan else None,
        verdict=of_offers(offers, asked, order.spare, unit, has_both_kinds=has_both_kinds),
        qps=order.qps or asked * (best.qps or 0) / (best.sessions or 1),
        sessions=spec.sessions,
        spare=order.spare,
        offers=tuple(offers),
        bounds=bounds_of(spec),
        notes=best.plan.notes if best.plan else (),
    )


class _Buyer:
    def __init__(self, spec: Spec, order: Order, progress: Progress) -> None:
        self._spec, self._order, self._progress = spec, order, progress
        self.refusals: dict[Device, BadInput] = {}  # of devices that cannot be planned for at all
        # Both depend on the precision, which may depend on the devices.
        self._memos: dict[object, Memo] = defaultdict(lambda: Memo({}, {}, {}))
        specs = {weights_of(each): each for each in (self._spec_of([s]) for s in order.supplies)}
        self._workloads = {weights: load_workload(each) for weights, each in specs.items()}

    def offer(self, supplies: Sequence[Supply], below: float) -> Offer:
        """The cheapest fleet with all these kinds in it, if it costs less than `below`."""
        spec = self._spec_of(supplies)
        none = Offer(device="+".join(spec.kinds), price=supplies[0].price)
        if self._spec.layouts and not spec.layouts:
            return structs.replace(none, error="no --layout is of this GPU alone")
        try:
            return self._cheapest(spec, self._workloads[weights_of(spec)], supplies, below, none)
        except BadInput as error:
            if len(supplies) == 1:
                self.refusals[spec.device] = error
            return structs.replace(none, error=str(error))

    def _spec_of(self, supplies: Sequence[Supply]) -> Spec:
        """With the layouts for just these kinds. A calibration corrects only its own device."""
        spec, kinds = self._spec, [each.device for each in supplies]
        calibration = spec.calibration
        if (
            calibration
            and read_json(Path(calibration).expanduser(), Calibration).device not in kinds
        ):
            calibration = None
        is_limited = spec.devices or kinds == ["cpu"]
        most = device_count(structs.replace(spec, device=kinds[0])) if is_limited else MAX_DEVICES
        layouts = (
            t for t in spec.layouts if set(devices_of(parse_layout(t), kinds[0])) == {*kinds}
        )
        changed = structs.replace(
            spec,
            device=kinds[0],
            devices=most,
            gpus=dict.fromkeys(kinds, most) if len(kinds) > 1 else {},
            layouts=tuple(layouts),
            calibration=calibration,
            replicas=1,
        )
        return with_usual_length(changed)

    def _cheapest(
        self, spec: Spec, workload: Workload, supplies: Sequence[Supply], below: float, none: Offer
    ) -> Offer:
        order, named, question = self._order, named_layouts(spec), question_of(spec, workload)
        check_settings(spec)
        check_sessions(spec, workload)
        qps = (order.qps or 0) / question.load.peak_factor
        if isinstance(question.load, Sessions) and spec.sessions:
            qps = question.load.amount_of(spec.sessions)
        elif isinstance(question.load, Sessions):
            question = question.with_load(counts_rate=True)
        objective = LeastCost(
            qps=qps,
            prices=tuple(each.price for each in supplies),
            most_devices=tuple(each.most for each in supplies),
            bought_together=tuple(
                gpus_per_machine(each.device) if order.whole_machines else 1 for each in supplies
            ),
            spare=order.spare,
        )
        trials = Trials(question, self._progress)
        memo = self._memos[weights_of(spec), kv_dtype_of(spec)]
        estimates = PoolEstimates(trials, question.edges[1], memo)
        candidates = Candidates.of(question, named)
        if not named:
            candidates = replica_layouts(trials, estimates, objective, device_count(spec))
        sizes = [worker.num_devices for worker in trials.chooser.fitting_shapes]
        if not named and min(sizes, default=math.inf) > device_count(spec):
            reason = f"{spec.model} fits no replica: {smallest_worker_words(spec, workload)}"
            return structs.replace(none, error=reason)
        unsplit, best = cheapest(trials, estimates, candidates, objective, below)
        if best is None:
            why = None if spec.gpus else _why_none(trials, candidates, objective)
            return structs.replace(none, error=why)

        fleet, needs = _fleet(trials, objective, best), devices_of(best.layout, spec.device)
        one = structs.replace(
            spec,
            layouts=(fleet.layout,),
            devices=needs.total(),
            gpus=dict(needs) if spec.gpus else {},
            replicas=fleet.replicas,
            sessions=None,  # its plan is at the most that one replica holds
            price=fleet.price_per_hour / fleet.devices if spec.gpus else none.price,
        )
        answer = answer_at_most_load(trials, [best.layout], one.price)
        if (peak := question.load.peak_factor) > 1.005:
            answer.notes.append(
                f"The trace peaks at {peak:.2f} times its mean, so the fleet is sized for a "
                f"mean of {objective.qps:.3g} queries/s. The rates in its plan are means."
            )
        plan = results_of(answer, one, question)
        found = structs.replace(none, **structs.asdict(fleet), price=one.price, plan=plan)
        return _beside(found, unsplit and _fleet(trials, objective, unsplit))


def _fleet(trials: Trials, objective: LeastCost, found: Found) -> Fleet:
    devices = Candidates.of(trials.question, [found.layout]).devices
    replicas = int(objective.replicas(devices, np.array([found.qps]), objective.spare)[0])
    price_per_hour = round(replicas * float(devices[0] @ objective.prices), 6)
    load, run = trials.load, trials.runs[found.layout]
    asked_qps, qps, sessions = objective.qps, (replicas - objective.spare) * found.qps, None
    if isinstance(load, Sessions) and run.sessions:
        each_qps = run.achieved_qps / run.sessions
        if not load.counts_rate:
            asked_qps, qps = (each * load.slowest_turn_s * each_qps for each in (asked_qps, qps))
        sessions = int(round(qps / each_qps, 6))
    tokens_per_s = asked_qps * (load.request.decodes + 1)
    return Fleet(
        layout=str(found.layout),
        replicas=replicas,
        devices=replicas * found.layout.num_devices,
        qps=qps * load.peak_factor,
        sessions=sessions,
        price_per_hour=price_per_hour,
        cost_per_million_tokens=price_per_hour * 1e6 / (3600 * tokens_per_s),
    )


def _cheapest_unsplit(offers: Sequence[Offer]) -> Fleet | None:
    """Its layout names its kind of GPU."""
    fleets = (
        structs.replace(fleet, layout=f"{fleet.layout.partition('@')[0]}@{each.device}")
        for each in offers
        if (fleet := each.aggregated)
    )
    return min(fleets, key=_price, default=None)


def _beside(offer: Offer, unsplit: Fleet | None) -> Offer:
    saving = 1 - _price(offer) / unsplit.price_per_hour if unsplit else None
    return structs.replace(offer, aggregated=unsplit, saving=saving)


def _price(each: Offer | Fleet) -> float:
    return each.price_per_hour or math.inf


def _why_none(trials: Trials, candidates: Candidates, objective: LeastCost) -> str:
    if advice := nearest_bounds(trials, candidates, trials.question.edges[1]):
        return f"no layout meets the bounds at the low end of the range. {advice[0].rstrip('.')}"
    [most] = objective.most_devices
    limit = f"{MOST_REPLICAS:,} replicas" if math.isinf(most) else f"the {most:,} on offer"
    return f"no fleet of up to {limit} was found for this rate"
