"""Accuracy runs and TEST06 against an endpoint, and the judgement of their logs."""

import tempfile
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from deploy.backends import backend_of
from harness.mlperf import rouge
from harness.mlperf.accuracy_log import Ids, Test06, read_accuracy_log, verify_test06
from harness.mlperf.accuracy_targets import OFFICIAL, Check, as_reference, check_scores, within
from harness.mlperf.endpoint import Endpoint
from harness.mlperf.job import AUDIT_CONF, USER_CONF, Mode
from harness.mlperf.logs import LOG_FILES
from harness.mlperf.progress import Say, progress_printer
from harness.mlperf.trial import TrialOptions, generate_load
from harness.mlperf.verdict import caches_prefixes
from harness.models import checkpoint_of, weights_of
from harness.workload.tokenizer import load_tokenizer
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput, RunFailed
from splitserve.files import read_json
from splitserve.output_folder import OutputFolder

ACCURACY_RECORD, SCORES_RECORD = "accuracy.json", "scores.json"
ACCURACY_FOLDER, TEST06_FOLDER, REFERENCE_FOLDER = "accuracy", "TEST06", "reference"
SCORES_FILE, TEST06_FILE = "accuracy.txt", "verify_accuracy.txt"
DEFAULT_TARGET = 99.0
# Latency is not judged, so LoadGen issues quickly and `TrialOptions.max_streams` sets the pace.
_ISSUE_QPS = 1000.0

Answers = Mapping[int, Ids]


class Reference(msgspec.Struct, frozen=True):
    """The answers of another run, as a rule the model's own aggregated one."""

    name: str
    answers: Answers
    launched_with: Spec | None = None  # None if we did not start the workers ourselves

    def must_equal(self, spec: Spec) -> bool:
        """Whether both runs had one checkpoint, and an engine that is exact in any layout."""
        engines = {
            (each.resolved_backend, each.device, checkpoint_of(each), weights_of(each))
            for each in (spec, self.launched_with)
            if each
        }
        is_exact = backend_of(spec).is_exact(spec.device)
        return is_exact and self.launched_with is not None and len(engines) == 1


class Accuracy(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    basis: str = "measured"
    passed: bool | None = None  # None if nothing was there to be checked against
    scores: rouge.Scores | None = None
    reference: str | None = None
    target: float | None = None
    checks: tuple[Check, ...] = ()
    same_answers: int | None = None  # as the reference run's, token for token
    test06: Test06 | None = None
    official: bool = False
    notes: tuple[str, ...] = ()
    layout: str | None = None
    workload_digest: str | None = None
    spec: Spec


def check_scorable(workload: Workload) -> None:
    if workload.references is None:
        raise BadInput(
            f"workload {workload.name} has no reference answers to score against: give a file of "
            "prompts and references with --workload (and --column reference=NAME if need be)"
        )


def files_in(subfolder: str) -> list[str]:
    """All that a run may leave in one of its three subfolders."""
    names = (*LOG_FILES, USER_CONF, AUDIT_CONF, SCORES_FILE, TEST06_FILE)
    return [f"{subfolder}/{name}" for name in names]


def accuracy_folder(folder: Path, record: str, subfolders: Collection[str] = ()) -> OutputFolder:
    """The `--out` of an accuracy run, checked."""
    out = OutputFolder(folder, "accuracy")
    adopt = out.predates_record(record, lambda file: read_json(file, Accuracy))
    out.check([record, *(name for each in subfolders for name in files_in(each))], adopt=adopt)
    return out


def collect(
    endpoint: Endpoint,
    spec: Spec,
    workload: Workload,
    out: OutputFolder,
    subfolder: str,
    options: TrialOptions,
    say: Say,
) -> None:
    """Leave LoadGen's logs of an accuracy or TEST06 run in the subfolder."""
    for name in files_in(subfolder):
        out.remove(name)
    mode: Mode = "test06" if subfolder == TEST06_FOLDER else "accuracy"
    options = replace(options, on_progress=progress_printer(say), waits_when_busy=True)
    # LoadGen writes over whatever is in its folder, and what it leaves has no record.
    with tempfile.TemporaryDirectory(dir=out.path, prefix=".partial-") as scratch:
        stats = generate_load(endpoint, spec, workload, _ISSUE_QPS, Path(scratch), mode, options)
        for log in Path(scratch).iterdir():
            out.write(f"{subfolder}/{log.name}", log.read_bytes())
    if stats.ending != "finished":
        raise (BadInput if stats.ending == "refused" else RunFailed)(stats.failure)
    if stats.num_one_token:
        say(f"  {stats.num_one_token:,} answers had one token, which LoadGen logs as an error")


def eos_ids_of(spec: Spec) -> Collection[int]:
    if spec.model in OFFICIAL and spec.checkpoint is None:
        return OFFICIAL[spec.model].eos_ids  # the tokenizer is gated, and not needed
    return load_tokenizer(spec).eos_token_ids


def verify_folder(spec: Spec, out: OutputFolder) -> Test06:
    folder = out.path / TEST06_FOLDER
    entries = read_accuracy_log(folder, "int32")
    test06 = verify_test06(entries, eos_ids_of(spec), offline=spec.scenario == "offline")
    out.write(folder / TEST06_FILE, test06.as_text())
    return test06


def judge_answers(
    spec: Spec,
    workload: Workload,
    answers: Answers,
    reference: Reference | None,
    target: float | None,
    *,
    launched: bool = False,
) -> Accuracy:
    """Against `reference` if there is one; else against MLPerf's, on MLPerf's data."""
    assert workload.references is not None
    tokenizer, official = load_tokenizer(spec), OFFICIAL.get(spec.model)
    scores = rouge.score(answers, workload.references, tokenizer)
    target = target or (official.target if official else DEFAULT_TARGET)
    notes = [] if rouge.has_sentence_data() else [rouge.SENTENCE_NOTE]
    if len(answers) < len(workload):
        notes.append(f"The log answers {len(answers):,} of {len(workload):,} samples.")
    if num_bare := sum(workload.references[sample] is None for sample in answers):
        notes.append(f"ROUGE leaves out {num_bare:,} samples that have no reference answer.")
    name, same, checks = None, None, []
    if reference:
        name, same = reference.name, _count_same(answers, reference)
        theirs = rouge.score(reference.answers, workload.references, tokenizer)
        checks = check_scores(scores, as_reference(theirs), target)
        # Any answers reach 99% of nothing, so a reference that scores nothing must be matched.
        if (launched and reference.must_equal(spec)) or not theirs.rouge1:
            checks.append(within("same_answers", same, len(answers), 1.0))
    elif official and workload.official:
        name, checks = "MLPerf", check_scores(scores, official.scores, target)
        checks.append(within("gen_num", scores.gen_num, len(workload), 1.0))
    else:
        notes.append("Not gated: there is no reference. Give an earlier run with --reference.")
    is_mlperfs_gate = bool(
        official and workload.official and not reference and target >= official.target
    )
    return Accuracy(
        passed=all(check.passed for check in checks) if checks else None,
        scores=scores,
        reference=name,
        target=target if checks else None,
        checks=tuple(checks),
        same_answers=same,
        official=is_mlperfs_gate and not (caches_prefixes(spec) or spec.speculation),
        notes=tuple(notes),
        workload_digest=workload.digest,
        spec=spec,
    )


def with_test06(accuracy: Accuracy, test06: Test06) -> Accuracy:
    """TEST06 can fail a run, but its passing says nothing of answers that were not gated."""
    passed = test06.passed and (accuracy.passed if accuracy.scores else True)
    return msgspec.structs.replace(accuracy, test06=test06, passed=passed)


def scores_text(scores: rouge.Scores) -> str:
    """`accuracy.txt`, whose line the submission checker reads as a printed dictionary."""
    return f"\nResults\n\n{msgspec.structs.asdict(scores)}\n"


def _count_same(answers: Answers, reference: Reference) -> int:
    if answers.keys() != reference.answers.keys():
        raise BadInput(
            f"the reference answers other samples ({len(reference.answers):,} of them, against "
            f"{len(answers):,}): make both runs with one workload"
        )
    return sum(np.array_equal(ids, reference.answers[sample]) for sample, ids in answers.items())
