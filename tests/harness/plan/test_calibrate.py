import numpy as np
import pytest
from msgspec import structs

from harness.plan.api import plan
from harness.plan.calibrate.calibrating import _SimulatedLayout, least_error
from harness.plan.calibrate.measurements import read_measurements
from harness.plan.costs.calibration import Calibration, Correction
from harness.plan.from_spec.notes import calibration_notes
from harness.workload.load import load_workload
from splitserve.config.spec import Spec
from splitserve.files import write_json
from tests.harness.mlperf.command import splitserve

SPEC = Spec(
    model="llama2-70b",
    device="h200",
    workload="500:50",
    layouts=("2A", "1P+1D"),
    min_duration_s=60,
)
FLAGS = ("--model", "llama2-70b", "--workload", "500:50", "--min-duration-s", 60, "--layout", "2A")
REFERENCE = ("--model", "llama2-70b", "--device", "rtx-pro-6000", "--layout", "8A")


@pytest.fixture(scope="module")
def slow_machine(tmp_path_factory):
    """A sweep of a machine whose smallest step takes 1.5 times as long, and further work 1.2.

    Its splits are 1.3 times slower again.
    """
    folder = tmp_path_factory.mktemp("sweep")
    truth = Calibration(
        basis="measured",
        model=SPEC.model,
        weights="fp8",
        device=SPEC.device,
        correction=Correction(step_factor=1.5, work_factor=1.2, split_factor=1.3),
        num_runs=1,
        error_before=0,
        error_after=0,
    )
    write_json(folder / "truth.json", truth)
    slow = structs.replace(SPEC, calibration=str(folder / "truth.json"))
    results = structs.replace(plan(slow, load_workload(SPEC)), basis="measured", spec=SPEC)
    write_json(folder / "results.json", results)
    return folder, results


def test_calibration_recovers_a_machines_speed_and_the_plan_follows_it(slow_machine, tmp_path):
    (folder, measured), out = slow_machine, tmp_path / "calibration.json"
    found = splitserve("calibrate", folder, "--out", out, "--json").document
    assert found["correction"]["step_factor"] == pytest.approx(1.5, rel=0.05)
    assert found["correction"]["work_factor"] == pytest.approx(1.2, rel=0.05)
    assert found["correction"]["split_factor"] == pytest.approx(1.3, rel=0.05)
    assert found["error_after"] < 0.03 < 0.15 < found["error_before"]

    after = splitserve("plan", *FLAGS, "--device", "h200", "--calibration", out, "--json").document
    true = next(each for each in measured.layouts if each.layout == "2A")
    assert after["layouts"][0]["tokens_per_s"] == pytest.approx(true.tokens_per_s, rel=0.03)
    assert any(note.startswith("Calibrated to") for note in after["notes"])
    elsewhere = splitserve("plan", *FLAGS, "--device", "b200", "--calibration", out)
    assert elsewhere.code == 2 and "was measured on h200" in elsewhere.err


def test_a_closed_loop_on_another_engine_calibrates_too(slow_machine, tmp_path):
    spec = structs.replace(SPEC, backend="vllm", concurrency=16, min_duration_s=None)
    slow = structs.replace(spec, calibration=str(slow_machine[0] / "truth.json"))
    results = structs.replace(plan(slow, load_workload(spec)), basis="measured", spec=spec)
    write_json(tmp_path / "results.json", results)
    found = splitserve("calibrate", tmp_path, "--out", tmp_path, "--json").document
    assert found["backend"] == "vllm" and found["error_after"] < 0.04 < 0.15 < found["error_before"]
    [note] = calibration_notes(
        structs.replace(SPEC, calibration=str(tmp_path / "calibration.json"))
    )
    assert "ran on vllm, and this plan is for trtllm" in note


def test_a_published_loadgen_log_brings_tpot_to_its_own(test_data, tmp_path):
    log = test_data / "loadgen-logs/v6.1_dell_rtxpro6000x8_server_summary.txt"
    flags = (*REFERENCE, "--max-num-tokens", 1280, "--max-batch-size", 1024)
    outcome = splitserve("calibrate", log, *flags, "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    line = next(line for line in outcome.out.splitlines() if "mean TPOT" in line)
    measured, predicted, calibrated = map(float, line.split()[-3:])
    assert measured == pytest.approx(167.7, abs=0.1)
    assert abs(calibrated - measured) < abs(predicted - measured)
    assert (tmp_path / "calibration.json").is_file()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (REFERENCE[:4], "does not say what served it"),
        ((*REFERENCE, "--workload", "100:10"), "has answers of"),
    ],
)
def test_a_log_needs_the_deployment_that_made_it(test_data, tmp_path, flags, cause):
    log = test_data / "loadgen-logs/v6.1_dell_rtxpro6000x8_server_summary.txt"
    outcome = splitserve("calibrate", log, *flags, "--out", tmp_path)
    assert outcome.code == 2 and cause in outcome.err
    assert not list(tmp_path.iterdir())


def test_what_is_not_a_measurement_is_refused_and_no_other_file_is_replaced(slow_machine, tmp_path):
    folder, results = slow_machine
    write_json(tmp_path / "plan" / "results.json", structs.replace(results, basis="predicted"))
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    for words, cause in [
        ((), "needs measurements"),
        ((tmp_path / "plan",), "is a plan"),
        ((tmp_path,), "holds none of"),
        ((notes,), "notes.txt"),
        ((folder, "--out", notes), "has no record of it"),
    ]:
        outcome = splitserve("calibrate", "--out", tmp_path / "new.json", *words)
        assert outcome.code == 2 and cause in outcome.err
    assert notes.read_text() == "mine" and not (tmp_path / "new.json").exists()


def test_one_wild_result_barely_moves_a_fit():
    results = np.array([0.2] * 9 + [3.0])
    [found] = least_error(lambda unknowns: unknowns[0] - results, np.array([0.02]))
    assert found == pytest.approx(0.2, abs=0.02)


def test_a_sweep_of_sessions_is_repeated_with_its_sessions_and_not_its_rate(tmp_path):
    chat = "chat:system=100,document=2500,user=40,answer=20,turns=4,pause=2-4"
    spec = structs.replace(SPEC, workload=chat, layouts=("1A",), min_duration_s=20)
    results = structs.replace(plan(spec, load_workload(spec)), basis="measured")
    write_json(tmp_path / "results.json", results)
    [measurement] = read_measurements([str(tmp_path)], lambda stored: stored)
    *latencies, most = _SimulatedLayout(measurement).figures(Correction())
    assert most.name.endswith("sessions") and most.measured == results.layouts[0].sessions
    assert max(abs(each.log_error) for each in (*latencies, most)) < 0.05
