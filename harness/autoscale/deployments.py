"""A deployment that the autoscaler may change, for `serve` and `deploy`."""

import math

from msgspec import structs

from harness.autoscale.capacity import Capacity
from harness.autoscale.sample import mix_of
from harness.autoscale.settings import Counts
from harness.autoscale.workers import Limits, autoscaling_for
from harness.mlperf.progress import to_stderr
from harness.plan.from_spec.context_limit import context_notes
from harness.plan.from_spec.streaming import streaming_for
from harness.plan.pools import with_generating
from harness.plan.progress import reported
from harness.resolve import resolve
from harness.workload.load import load_workload
from splitserve.config.deployment import Deployment, PlannedLoad
from splitserve.config.layout import MAX_WORKERS, Layout
from splitserve.config.spec import Spec


def resolve_autoscaled(
    spec: Spec, layout: Layout | None, limits: Limits, *, may_add_pool: bool
) -> tuple[Deployment, Capacity, list[str]]:
    """It starts as `layout`, or else as small as the limits allow. The list has notes."""
    spec = structs.replace(spec, devices=limits.most_devices, replicas=1)
    with reported(to_stderr) as progress:
        settings = autoscaling_for(
            spec, load_workload(spec), layout, limits, progress, may_add_pool=may_add_pool
        )
        capacity = Capacity(settings)
        mix, most = mix_of(capacity.workload), Counts(MAX_WORKERS, MAX_WORKERS)
        counts = Counts.of(layout) if layout else capacity.cheapest(0, mix, Counts(0, 0), most, 0)
        # Frontends and routers do not scale, so there are enough for the largest fleet.
        most_qps = settings.most_devices / capacity.request_device_s(mix)
    planned = PlannedLoad(qps=most_qps, prompt_tokens=mix.prompt, answer_tokens=mix.answer)
    groups = with_generating(counts.on(settings.groups), admission=planned)
    deployment = resolve(spec, settings.layout(counts), groups=groups)
    longest_s = max(settings.sample.output_lens) * capacity.token_s(mix)
    drain_s = max(deployment.deadlines.drain_s, math.ceil(longest_s))
    deadlines = structs.replace(deployment.deadlines, drain_s=drain_s)
    notes = [
        f"autoscaling uses {settings.least_devices} to {settings.most_devices} devices, for "
        f"p{settings.bounds.percentile:g} TTFT {settings.bounds.ttft_ms:,g} ms and TPOT "
        f"{settings.bounds.tpot_ms:,g} ms, and expects a worker to start in {settings.start_s:g} s",
        *context_notes(spec, groups),
        *streaming_for(spec, groups).notes,
    ]
    return structs.replace(deployment, deadlines=deadlines), capacity, notes
