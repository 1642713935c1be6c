"""Laying performance and accuracy runs out as MLPerf Inference requires, from v6.0 on."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import msgspec

from harness.mlperf import accuracy
from harness.mlperf.accuracy_log import CUT_MARK
from harness.mlperf.accuracy_targets import OFFICIAL
from harness.mlperf.job import USER_CONF
from harness.mlperf.logs import (
    ACCURACY_FILE,
    DETAIL_FILE,
    MAX_LOG_BYTES,
    SUMMARY_FILE,
)
from harness.mlperf.pairing import Pair
from harness.mlperf.system import UNKNOWN, describe_system
from harness.models import checkpoint_of, weights_of
from harness.text_file import read_text
from splitserve.errors import BadInput
from splitserve.files import to_json
from splitserve.output_folder import OutputFolder

_KEPT_BYTES = 4096  # of each end of an accuracy log; the checker allows 10 KiB in all
_NAME = re.compile(r"\w[\w.+ -]{0,99}", re.ASCII)
_SOURCE_NOTE = """# Source

These results were made with splitserve {version}, which drives LoadGen against an
OpenAI-compatible endpoint. Each scenario's README has the settings of its run.
"""


class Submission(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    folder: str
    benchmark: str
    scenarios: tuple[str, ...]
    warnings: tuple[str, ...]  # what keeps it from being accepted


@dataclass(frozen=True, kw_only=True)
class Names:
    submitter: str
    system: str
    division: str
    benchmark: str | None


def write_submission(
    pairs: Sequence[Pair], names: Names, described: Mapping[str, str], folder: Path
) -> Submission:
    """Other systems, benchmarks and scenarios in `folder` stay; these scenarios are replaced."""
    for flag, name in (("--submitter", names.submitter), ("--system", names.system)):
        if not _NAME.fullmatch(name):
            raise BadInput(f"{flag} {name!r} names a folder: use letters, digits, spaces and ._+-")
    spec = pairs[0].performance.spec
    benchmark = _benchmark(spec.model, names.benchmark)
    system = describe_system(spec, names.submitter, names.system, names.division, described)
    root = Path(names.division, names.submitter)
    results = root / "results" / names.system / benchmark
    files = {
        results / pair.scenario.title() / name: content
        for pair in pairs
        for name, content in _scenario_files(pair).items()
    }
    files[root / "systems" / f"{names.system}.json"] = to_json(system)
    source_note = root / "src" / benchmark / "README.md"
    if not (folder / source_note).exists():
        files[source_note] = _SOURCE_NOTE.format(version=version("splitserve"))
    out = OutputFolder(folder, "submission")
    adopt = out.predates_record(
        source_note, lambda file: "made with splitserve" in read_text(file, MAX_LOG_BYTES)
    )
    out.check(files, adopt=adopt)
    with out.locked():
        for path, content in files.items():
            out.write(path, content)
    scenarios = tuple(sorted(each.name for each in (folder / results).iterdir() if each.is_dir()))
    return Submission(
        folder=str(folder / root),
        benchmark=benchmark,
        scenarios=scenarios,
        warnings=tuple(_warnings(pairs, scenarios, system)),
    )


def _benchmark(model: str, chosen: str | None) -> str:
    """Another model stands in for llama2-70b, whose bounds it is given by default."""
    usual = OFFICIAL.get(model, OFFICIAL["llama2-70b"]).benchmark
    if chosen and model in OFFICIAL and not chosen.startswith(model):
        raise BadInput(f"--benchmark {chosen}: these runs are of {model}")
    return chosen or usual


def _scenario_files(pair: Pair) -> dict[Path, str | bytes]:
    run, spec = pair.folder / pair.performance.logs, pair.performance.spec
    answers = pair.accuracy_folder / accuracy.ACCURACY_FOLDER
    test06 = pair.accuracy_folder / accuracy.TEST06_FOLDER
    copies = {
        run / USER_CONF: ".",
        run / SUMMARY_FILE: "performance/run_1",
        run / DETAIL_FILE: "performance/run_1",
        answers / SUMMARY_FILE: "accuracy",
        answers / DETAIL_FILE: "accuracy",
        test06 / accuracy.TEST06_FILE: "TEST06",
        test06 / ACCURACY_FILE: "TEST06/accuracy",
    }
    for source in (*copies, answers / ACCURACY_FILE):
        if not source.is_file():
            raise BadInput(f"{source} is missing, and a submission needs it")
    log = (answers / ACCURACY_FILE).read_bytes()
    is_long = len(log) > 2 * _KEPT_BYTES
    cut = log[:_KEPT_BYTES] + CUT_MARK.encode() + log[-_KEPT_BYTES:] if is_long else log
    assert pair.accuracy.scores
    scores, weights = accuracy.scores_text(pair.accuracy.scores), weights_of(spec)
    measurements = {
        "input_data_types": "int32",
        "retraining": "No",
        "starting_weights_filename": checkpoint_of(spec),
        "weight_data_types": weights,
        "weight_transformations": "none" if weights == "bf16" else f"quantised to {weights}",
    }
    return {
        **{Path(folder, source.name): source.read_bytes() for source, folder in copies.items()},
        Path("accuracy", ACCURACY_FILE): cut,
        Path(
            "accuracy", accuracy.SCORES_FILE
        ): f"{scores}\nhash={hashlib.sha256(log).hexdigest()}\n",
        Path("measurements.json"): to_json(measurements),
        Path("README.md"): _readme(pair),
    }


def _readme(pair: Pair) -> str:
    performance = pair.performance
    spec = msgspec.to_builtins(performance.spec)
    usual = msgspec.to_builtins(type(performance.spec)())
    settings = {key: value for key, value in spec.items() if value != usual[key]}
    served = f"layout {performance.layout}" if performance.layout else "an external endpoint"
    lines = [
        f"# {pair.scenario.title()}",
        "",
        f"{performance.tokens_per_s:,.1f} tokens/s, measured by splitserve on {served}.",
        *(f"\n{line}" for line in _departures(pair)),
        "",
        "Besides `user.conf`, the run had these settings:",
        "",
        *(f"    {key} = {msgspec.json.encode(value).decode()}" for key, value in settings.items()),
    ]
    return "\n".join(lines) + "\n"


def _departures(pair: Pair) -> list[str]:
    name, differing = pair.scenario.title(), ", ".join(pair.performance.departures)
    lines = (
        [f"{name} is unofficial: it differs from MLPerf in its {differing}."] if differing else []
    )
    if not (differing or pair.performance.official):
        lines += [f"{name} is unofficial. {' '.join(pair.performance.notes)}"]
    if not pair.accuracy.official:
        lines += [f"{name}'s accuracy was not gated on MLPerf's reference."]
    return lines


def _warnings(pairs: Sequence[Pair], scenarios: Sequence[str], system: dict[str, str]) -> list[str]:
    warnings = [line for pair in pairs for line in _departures(pair)]
    if "Offline" not in scenarios:
        warnings.append("The closed division also needs an Offline result.")
    if not {"Server", "Interactive"} & set(scenarios):
        warnings.append("The closed division also needs a Server or an Interactive result.")
    if unknown := [key for key, value in system.items() if value == UNKNOWN]:
        warnings.append(f"Fill in with --describe FIELD=TEXT: {', '.join(unknown)}.")
    return warnings
