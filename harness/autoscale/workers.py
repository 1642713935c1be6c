"""Which workers to scale: the planner's search chooses their shapes and settings, once."""

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np
from msgspec import structs

from deploy.backends import backend_of
from harness.autoscale.sample import Sample
from harness.autoscale.settings import Autoscaling
from harness.plan.api import with_usual_length
from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.token_budget import BatchLimits
from harness.plan.from_spec.checks import MAX_DEVICES, check_settings
from harness.plan.from_spec.nearest_fit import smallest_worker_words
from harness.plan.from_spec.questions import question_of
from harness.plan.loads.rate import Rate
from harness.plan.pools import Groups, generating
from harness.plan.progress import Progress
from harness.plan.search.best_first import ONE_MACHINE
from harness.plan.search.candidates import Candidates
from harness.plan.search.most_load import try_roughly
from harness.plan.search.trials import Trials
from harness.plan.settings.kv_pool import DoesNotFit
from harness.workload.workload import Workload
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Layout, Role
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

# Wider workers scale in coarser steps, and decode workers cannot take over prompts. So either must
# serve this much more on each device.
_WORTHWHILE_GAIN = 1.1
_TUNED_WORKERS = 2
# The batch is made large enough for such requests, in case the lengths drift that way.
_SHORT_REQUEST = MeanRequest.of(np.array([256], np.int32), np.array([256], np.int32))


class Limits(NamedTuple):
    """None where the user gave none."""

    least_devices: int | None
    most_devices: int
    start_s: float | None


def autoscaling_for(
    spec: Spec,
    workload: Workload,
    layout: Layout | None,
    limits: Limits,
    progress: Progress,
    *,
    may_add_pool: bool = True,
) -> Autoscaling:
    """With the workers of `layout`, or else the best. Aggregated ones get a prefill pool to use."""
    _check(spec, layout, limits)
    sample = Sample.of(workload)
    tuned_for = dataclasses.replace(sample.workload(), longest_request=workload.longest_request)
    trials = Trials(question_of(with_usual_length(spec), tuned_for), progress)
    # NVIDIA's workers start differently if they are to take hand-offs, so their layout must ask.
    may_add_pool &= not (layout and backend_of(spec).image)
    layout = layout or _best_layout(trials, limits.most_devices)
    if layout is None:
        raise BadInput(f"{spec.model} does not fit: {smallest_worker_words(spec, workload)}")
    backend_of(spec).check_layout(spec, layout)
    hybrid = Layout(structs.replace(layout.decode, role=Role.PREFILL), layout.decode)
    has_room = 2 * layout.decode.devices_per_worker <= limits.most_devices
    if not layout.prefill and may_add_pool and has_room and trials.question.can_run(hybrid):
        layout = layout if trials.misfit(hybrid) else hybrid
    if reason := trials.misfit(layout):
        raise BadInput(f"layout {layout}: {reason}")
    assert isinstance(trials.load, Rate)
    return Autoscaling(
        groups=_tuned(trials, layout),
        bounds=trials.load.bounds,
        sample=sample,
        least_devices=limits.least_devices or 1,
        most_devices=limits.most_devices,
        start_s=backend_of(spec).usual_startup_s if limits.start_s is None else limits.start_s,
        delivery_ms=trials.load.delivery_ms,
    )


def _check(spec: Spec, layout: Layout | None, limits: Limits) -> None:
    check_settings(spec)
    if spec.scenario == "offline" or spec.concurrency or spec.sessions:
        raise BadInput("autoscaling follows a rate: leave out Offline, concurrency and sessions")
    if spec.router != "splitserve":
        raise BadInput("autoscaling reads our router's counters: leave out --router dynamo")
    if spec.gpus or (layout and any(pool.device for pool in layout.pools)):
        raise BadInput("autoscaling is for one kind of GPU: give it with --device, and no @")
    if limits.least_devices is not None and not 1 <= limits.least_devices <= limits.most_devices:
        raise BadInput(
            f"--min-devices {limits.least_devices}: give from 1 to the {limits.most_devices} "
            "devices that there are"
        )
    if limits.start_s is not None and not 0 <= limits.start_s <= 3600:
        raise BadInput(f"--start-s {limits.start_s:g}: give a time from 0 to 3600 seconds")
    if layout and layout.num_devices > limits.most_devices:
        raise BadInput(
            f"layout {layout} needs {layout.num_devices} devices, and autoscaling may use "
            f"{limits.most_devices}: raise --devices"
        )


def _best_layout(trials: Trials, most_devices: int) -> Layout | None:
    """The best on about one machine, from the narrowest workers up until wider ones gain little."""
    shapes, best, best_score = trials.chooser.fitting_shapes, None, 0.0

    def score(layout: Layout) -> float:
        each = trials.score(layout) / (layout.num_devices if trials.score(layout) > 0 else 1)
        return each / _WORTHWHILE_GAIN if layout.decode.role is Role.DECODE and each > 0 else each

    for size in sorted(
        {shape.num_devices for shape in shapes if shape.num_devices <= most_devices}
    ):
        machine = min(max(ONE_MACHINE, 2 * size), most_devices, MAX_DEVICES)
        alike = [shape for shape in shapes if shape.num_devices == size]
        candidates = Candidates.filling(trials.question, alike, [machine])
        if not len(candidates):
            continue
        leader = max(try_roughly(trials, candidates), key=score)
        if best and best_score > 0 and score(leader) < _WORTHWHILE_GAIN * best_score:
            break
        if best is None or score(leader) > best_score:
            best, best_score = leader, score(leader)
    return best


def _tuned(trials: Trials, layout: Layout) -> Groups:
    """The same for any numbers of these workers. Aggregated ones are tuned to serve alone."""
    last = structs.replace(layout.decode, count=_TUNED_WORKERS)
    first = layout.prefill and structs.replace(layout.prefill, count=2 * _TUNED_WORKERS)
    *prefill, guess = trials.chooser.groups(Layout(first, last))
    is_split = last.role is Role.DECODE
    tuned = generating(trials.tune(Layout(first if is_split else None, last)).groups)
    if not is_split:
        tuned = structs.replace(guess, engine=tuned.engine)
    return (*prefill, _with_wide_batch(trials, tuned))


def _with_wide_batch(trials: Trials, group: WorkerGroup) -> WorkerGroup:
    """The dispatcher fills a batch only as far as the KV and the TPOT bound allow."""
    engine = group.engine
    batch = max(engine.max_batch_size, trials.chooser.fitting_batch(group, _SHORT_REQUEST))
    budget = engine.max_num_tokens
    if group.pool.role is Role.DECODE:
        wanted = batch * (1 + engine.num_drafts)
        budget = max(budget, min(wanted, trials.chooser.budgets(group.pool)[-1]))
    with contextlib.suppress(DoesNotFit):
        return trials.chooser.with_limits(group, BatchLimits(budget, batch))
    return group
