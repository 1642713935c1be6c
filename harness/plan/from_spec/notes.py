"""What a plan says of its spec: what was assumed, and the published result for the same."""

import contextlib

from harness.models import PRESETS, bounds_of, recorded_quantization, weights_of
from harness.plan.costs.fitted import fitted
from harness.plan.from_spec.machines import read_calibration
from harness.plan.question import Question
from harness.results import Published
from harness.workload.workload import Workload
from splitserve.config.engines import ENGINES
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import Spec


def assumption_notes(spec: Spec, question: Question) -> list[str]:
    notes = [*question.load.workload.notes]
    if spec.device == "cpu" and question.choices.engine.cpu_layer_ms and not spec.calibration:
        notes.append(
            f"On a CPU, {spec.resolved_backend} is planned from the embedded engine's profile "
            "and a fixed overhead: `splitserve calibrate` on a sweep corrects that."
        )
    notes += dict.fromkeys(note for machine in question.machines for note in machine.notes())
    notes += [*_precision_notes(spec), *calibration_notes(spec)]
    config, engine = question.machines[0].config, question.choices.engine
    for feature in ("a split", "a prefix cache"):
        if engine.lacks(feature, config.model_type):
            notes.append(
                f"No layout has {feature}, which {spec.resolved_backend} does not support for "
                f"{config.architecture}: compare with another --backend."
            )
    if spec.speculation and not spec.acceptance:
        notes.append(
            f"Each further draft is taken to be kept {question.choices.acceptance:.0%} of the "
            "time. That depends on the text: give your own with --acceptance."
        )
    if spec.router == "dynamo":
        notes.append("The plan assumes splitserve's routing; Dynamo's stock router may do worse.")
    if spec.oversubscribe and spec.device != "cpu":
        notes.append("Workers that share a GPU are predicted as if each had its own.")
    if spec.replicas > 1:
        notes.append(f"Every figure is of one of the {spec.replicas} replicas.")
    return notes


def published_for(spec: Spec, workload: Workload) -> Published | None:
    """Only where the question is MLPerf's own: its model, data, precision and bounds."""
    preset = PRESETS.get(spec.model)
    if preset is None or not (workload.official or workload.name == preset.workload):
        return None
    usual = bounds_of(Spec(model=spec.model, scenario=spec.scenario))
    if bounds_of(spec) != usual or spec.ignore_eos or spec.concurrency:
        return None
    if workload.max_output_tokens != preset.max_output_tokens:
        return None
    asked = (spec.model, weights_of(spec), spec.device, spec.devices, spec.scenario)
    for best in fitted().published:
        if (best.model, best.weights, best.device, best.num_devices, best.scenario) == asked:
            return Published(tokens_per_s=best.tokens_per_s, source=best.source)
    return None


def calibration_notes(spec: Spec) -> list[str]:
    found = read_calibration(spec)
    if found is None:
        return []
    runs = f"{found.num_runs} {found.basis} run{'s' * (found.num_runs != 1)}"
    note = f"Calibrated to {runs}, which it matches within {found.error_after:.0%} on average."
    if (found.model, found.weights) != (spec.model, weights_of(spec)):
        note += f" Those ran {found.model} with {found.weights} weights, so it may not carry over."
    if found.backend and ENGINES[found.backend] != ENGINES[spec.resolved_backend]:
        note += f" Those ran on {found.backend}, and this plan is for {spec.resolved_backend}."
    if not found.backend and spec.device != "cpu":
        note += " It corrects an earlier version's step costs, so calibrate again if you can."
    return [note]


def _precision_notes(spec: Spec) -> list[str]:
    held = "others"
    with contextlib.suppress(UnsupportedModel):
        held = recorded_quantization(spec).weights
    if spec.device == "cpu" or spec.model in PRESETS or held == weights_of(spec):
        return []
    return [
        f"This is planned for {weights_of(spec)} weights, but the checkpoint holds {held}: "
        "to deploy it, name one of that precision with --checkpoint."
    ]
