"""What the autoscaling benchmarks share: the model, ServeGen's traffic, and a full simulation."""

import itertools
import os
import shutil
from importlib import resources
from pathlib import Path

import numpy as np

from benchmarks.table import skip
from harness.autoscale import traffic as traffics
from harness.autoscale.attainment import num_late, stretches_of
from harness.autoscale.capacity import Capacity
from harness.autoscale.rates_file import read_rates
from harness.autoscale.settings import Counts
from harness.autoscale.traffic import Rates, Traffic
from harness.autoscale.workers import Limits, autoscaling_for
from harness.plan.progress import Progress
from harness.workload.load import load_workload
from splitserve.config.spec import Spec

START_S = 120


def servegen_file() -> Path:
    path = Path(os.environ.get("SPLITSERVE_TEST_DATA", ""), "traffic/servegen-m-large-14d.csv")
    return path if path.is_file() else skip(f"SPLITSERVE_TEST_DATA does not hold {path.name}")


def servegen(start_s: float, end_s: float, scale: float = 1) -> Rates:
    rates = read_rates(servegen_file())
    rows = (start_s <= rates.times_s) & (rates.times_s <= end_s)
    times_s = rates.times_s[rows] - start_s
    return Rates(times_s, scale * rates.qps[rows], rates.prompts[rows], rates.answers[rows])


def qwen_in(folder: Path) -> Path:
    """Qwen3-32B, by the config that comes with the kernel timings."""
    config = resources.files("aiconfigurator_core") / "model_configs/Qwen--Qwen3-32B_config.json"
    (model := folder / "Qwen3-32B").mkdir()
    shutil.copy(str(config), model / "config.json")
    return model


def case_of(model: Path, rates: Rates, **keys) -> tuple[Capacity, Traffic]:
    """As `size --rates` sets them up, on H200s."""
    firsts = round(rates.prompts[0]), round(rates.answers[0])
    workload = ":".join(f"{n - n // 2}-{n + n // 2}" for n in firsts)
    spec = Spec(
        model=str(model), device="h200", ttft_ms=1000, tpot_ms=50, workload=workload, **keys
    )
    limits = Limits(None, 1024, START_S)
    settings = autoscaling_for(spec, load_workload(spec), None, limits, Progress())
    capacity = Capacity(settings)
    traffic = traffics.at_rates(rates, capacity.workload, settings.tick_s, settings.max_seq_len, 0)
    return capacity, traffic


def in_full(capacity: Capacity, traffic: Traffic, ready: np.ndarray) -> float:
    """The attainment with every request simulated, in one run for as long as the fleet stays."""
    lead_in = stretches_of(capacity, traffic).lead_in
    edges = [0, *(1 + np.flatnonzero(np.diff(ready, axis=0).any(axis=1))).tolist(), len(ready)]
    late = sum(
        num_late(
            capacity.settings,
            traffic,
            Counts(*ready[first].tolist()),
            max(first - lead_in, 0),
            first,
            end,
        )
        for first, end in itertools.pairwise(edges)
    )
    return 1 - late / traffic.arrivals.sum()
