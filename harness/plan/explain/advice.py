"""When nothing works: the nearest thing that does, checked before it is suggested."""

import math
from collections.abc import Iterator

from msgspec import structs

from harness.models import weights_of
from harness.plan.costs.gpus import GPUS, WEIGHT_BYTES
from harness.plan.costs.machines import machine_for
from harness.plan.search.rate import best_rate
from harness.plan.search.runs import Runs
from harness.plan.search.settings import Sizer
from harness.results import LoadPoint
from harness.workload.workload import Workload
from splitserve.config.layout import Layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

_MARGINS = (1.1, 1.3, 2.0, 4.0)


def looser_bounds(runs: Runs, sizer: Sizer, layout: Layout, idle: LoadPoint) -> list[str]:
    """`idle` has the layout's latencies at a load too light to matter."""
    bounds = runs.bounds
    for margin in _MARGINS:
        ttft_ms = max(bounds.ttft_ms, _round_up(margin * (idle.ttft_at_percentile_ms or 0)))
        tpot_ms = max(bounds.tpot_ms, _round_up(margin * (idle.tpot_at_percentile_ms or 0)))
        spec = structs.replace(runs.spec, ttft_ms=ttft_ms, tpot_ms=tpot_ms)
        looser = Runs(spec, runs.workload)
        groups = Sizer(spec, sizer.machine, runs.workload).groups(layout)
        rate = best_rate(looser, groups, precision=0.05, short=True)
        flags = [f"--ttft-ms {ttft_ms:g}"] * (ttft_ms > bounds.ttft_ms)
        flags += [f"--tpot-ms {tpot_ms:g}"] * (tpot_ms > bounds.tpot_ms)
        if rate.qps and flags:
            return [
                f"The nearest that works is {' '.join(flags)}, where {layout} serves about "
                f"{looser.tokens_per_s(rate.run):,.0f} tokens/s."
            ]
    return []


def roomier_machines(spec: Spec, workload: Workload, num_devices: int) -> list[str]:
    options = list(_roomier(spec, workload, num_devices))
    if not options:
        return ["It fits no worker on one machine: use a smaller model or shorter requests."]
    return [f"The nearest that fits: {'; or '.join(options)}."]


def _roomier(spec: Spec, workload: Workload, num_devices: int) -> Iterator[str]:
    def least_tp(changed: Spec) -> int | None:
        try:
            return min(Sizer(changed, machine_for(changed), workload).fitting_tps(), default=None)
        except BadInput:
            return None

    if tp := least_tp(spec):
        devices = f"--devices {tp} " * (tp > num_devices)
        yield f"{devices}--layout {max(1, num_devices // tp)}A" + f"tp{tp}" * (tp > 1)
    allowed = max(min(tp - 1, num_devices) if tp else num_devices, 1)
    weights = weights_of(spec)
    for narrower in reversed(GPUS[spec.device].tflops):
        if WEIGHT_BYTES[narrower] < WEIGHT_BYTES[weights]:
            needed = least_tp(structs.replace(spec, weights=narrower))
            if needed and needed <= allowed:
                yield f"--weights {narrower}"
                break
    for device in sorted(GPUS, key=lambda name: GPUS[name].memory_gb):
        if GPUS[device].memory_gb > GPUS[spec.device].memory_gb:
            needed = least_tp(structs.replace(spec, device=device, calibration=None))
            if needed and needed <= allowed:
                yield f"--device {device}"
                break


def _round_up(ms: float) -> float:
    """To two figures."""
    if ms <= 0:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(ms)) - 1)
    return round(math.ceil(ms / unit) * unit, 6)
