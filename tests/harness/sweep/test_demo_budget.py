"""The demo's spec on CPUs of many speeds, with the real sweep on a virtual clock."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from deploy.doctor import Findings
from harness.mlperf import rules
from harness.results import LoadPoint, MapCell
from harness.spec_file import read_spec
from harness.sweep import rate_search, run
from harness.sweep.budget import parse_budget
from harness.sweep.candidates import Candidate
from harness.workload.load import load_workload
from splitserve.config.spec import Spec
from tests.deploy.deployments import deployment_of
from tests.harness.sweep.test_search import trial

DEMO = read_spec(Path(__file__).parents[3] / "examples/demo.toml")
CELL = MapCell(
    prompt_tokens=64,
    output_tokens=16,
    tpot_ms=200,
    best="2A",
    tokens_per_s=1,
    aggregated_tokens_per_s=1,
)


def swept(monkeypatch, folder, workload, split_qps, error, first_run_s):
    """The aggregated layout is half as fast again. A plan is `error` times the truth."""
    clock = SimpleNamespace(now_s=0.0)
    limits = {"2A": 1.5 * split_qps, "1P+1D": split_qps}

    def planned(*_, with_map=False):
        clock.now_s += 30 * with_map
        return SimpleNamespace(published=None, winner_map=(CELL,) * with_map)

    def candidates(*_):
        clock.now_s += first_run_s  # to download, compile and profile
        latencies = {"ttft_mean_ms": 800, "tpot_mean_ms": 80}
        points = (
            LoadPoint(valid=True, qps=error * qps, tokens_per_s=1, **latencies)
            for qps in limits.values()
        )
        return list(map(Candidate, limits, map(deployment_of, limits), points)), planned()

    class TrialRunner:
        def __init__(self, deployment, *_):
            self.limit, self.is_running, self.startup_s = limits[str(deployment.layout)], False, 12

        def attempt(self, spec, qps, _, options):
            count = rules.run_length(spec, workload, qps)
            clock.now_s += 0 if self.is_running else self.startup_s
            self.is_running = True
            # At worst, a trial is lost with its last query.
            for _ in range(round(rules.poisson_arrivals_s(spec.seed, qps, count)[-1] + 4)):
                clock.now_s += 1
                options.on_progress(None, count)
            return trial(qps, "valid" if qps <= self.limit else "too slow")

        def close(self):
            self.is_running = False

    for module in (run, rate_search):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now_s)
    monkeypatch.setattr(rate_search, "progress_printer", lambda _: lambda *_: None)
    stand_ins = {
        "candidates": candidates,
        "plan": planned,
        "TrialRunner": TrialRunner,
        "load_workload": lambda _: workload,
        "localize": lambda _: None,
        "examine": lambda _: Findings(ok=True, checks=(), gpus=(), link=None, warnings=()),
        "write_report": lambda *_: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(run, name, stand_in)
    return run.sweep(DEMO, folder, print), clock.now_s


# At one query a second a trial takes a minute: too long to correct a plan that is twice too high.
@pytest.mark.parametrize(
    ("split_qps", "first_run_s", "error"),
    [
        *((qps, first_run_s, e) for qps, first_run_s in ((10, 20), (2, 60)) for e in (0.6, 1, 2)),
        *((1, 80, error) for error in (0.6, 1, 1.3)),
    ],
)
def test_both_layouts_end_valid_in_time(
    monkeypatch, tmp_path, tiny_model, split_qps, first_run_s, error
):
    workload = load_workload(Spec(model=str(tiny_model), workload="64:16"))
    results, seconds = swept(monkeypatch, tmp_path, workload, split_qps, error, first_run_s)
    assert [row.valid for row in results.layouts] == [True, True]
    assert seconds <= parse_budget(DEMO.budget) + 1 < 360
    assert bool(results.winner_map) == (split_qps > 1 and error == 1)  # with time to spare
