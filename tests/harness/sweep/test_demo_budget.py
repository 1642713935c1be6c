"""The demo's spec on CPUs of many speeds, with the real sweep on a virtual clock."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec import structs

from deploy.doctor import Findings
from harness.mlperf import rules
from harness.results import LoadPoint, MapCell
from harness.spec_file import read_spec
from harness.sweep import deadline, layout_run, rate_search, run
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


def swept(monkeypatch, folder, workload, split_qps, error, first_run_s, spec=DEMO, startup_s=12):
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
        def __init__(self, deployment, _, __, deadline, say):
            self.limit, self.deadline = limits[str(deployment.layout)], deadline
            self.is_running, self.startup_s = False, startup_s

        def run_trial(self, spec, qps, _, options):
            count = rules.run_length(spec, workload, qps)
            with self.deadline.clock.startup():
                clock.now_s += 0 if self.is_running else self.startup_s
            self.is_running = True
            # At worst, a trial is lost with its last query.
            for _ in range(round(rules.poisson_arrivals_s(spec.seed, qps, count)[-1] + 4)):
                clock.now_s += 1
                options.on_progress(None, count)
            return trial(qps, "valid" if qps <= self.limit else "too slow")

        def close(self):
            self.is_running = False

    monkeypatch.setattr(deadline, "monotonic", lambda: clock.now_s)
    monkeypatch.setattr(layout_run, "TrialRunner", TrialRunner)
    monkeypatch.setattr(
        layout_run, "deployment_of", lambda _, name, *__, **___: deployment_of(str(name))
    )
    monkeypatch.setattr(rate_search, "progress_printer", lambda _: lambda *_: None)
    stand_ins = {
        "candidates": candidates,
        "plan": planned,
        "load_workload": lambda _: workload,
        "check_machine": lambda _: None,
        "localize": lambda _: None,
        "examine_machine": lambda _: Findings(ok=True, checks=(), gpus=(), link=None, warnings=()),
        "write_report": lambda *_: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(run, name, stand_in)
    return run.sweep(spec, folder, print), clock.now_s


@pytest.fixture
def workload(tiny_model):
    return load_workload(Spec(model=str(tiny_model), workload="64:16"))


# At one query a second a trial takes a minute: too long to correct a plan that is twice too high.
@pytest.mark.parametrize(
    ("split_qps", "first_run_s", "error"),
    [
        *((qps, first_run_s, e) for qps, first_run_s in ((10, 20), (2, 60)) for e in (0.6, 1, 2)),
        *((1, 80, error) for error in (0.6, 1, 1.3)),
    ],
)
def test_both_layouts_end_valid_in_time(
    monkeypatch, tmp_path, workload, split_qps, first_run_s, error
):
    results, seconds = swept(monkeypatch, tmp_path, workload, split_qps, error, first_run_s)
    assert [row.valid for row in results.layouts] == [True, True]
    assert seconds <= parse_budget(DEMO.budget) + 1 < 360
    assert bool(results.winner_map) == ((split_qps, error) == (10, 1))  # with time to spare
    if split_qps > 1 and error == 1:
        assert results.layouts[0].confirmed.qps == results.layouts[0].qps
    else:
        assert bool(results.layouts[0].confirmed) != ("not yet been confirmed" in results.verdict)


def test_an_engines_long_startups_are_not_taken_from_a_short_budget(
    monkeypatch, tmp_path, workload
):
    spec = structs.replace(DEMO, backend="vllm")
    results, seconds = swept(monkeypatch, tmp_path, workload, 10, 1, 20, spec, startup_s=170)
    assert [row.qps for row in results.layouts] == [15, 10] and results.layouts[0].confirmed.valid
    assert parse_budget(DEMO.budget) < seconds <= parse_budget(DEMO.budget) + 3 * 170


def test_a_long_budget_is_a_cap_and_keeps_time_for_the_confirmation(
    monkeypatch, tmp_path, workload
):
    spec = structs.replace(DEMO, backend="vllm", budget="2h", min_duration_s=400, precision=0.001)
    results, seconds = swept(monkeypatch, tmp_path, workload, 1, 0.6, 20, spec, startup_s=120)
    assert results.layouts[0].confirmed.valid and 6600 < seconds <= 7200
