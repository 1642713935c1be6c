"""`splitserve accuracy`: score a layout, an endpoint or a log as MLPerf does, and run TEST06."""

import argparse
import math
import os
from pathlib import Path

from msgspec import structs

from deploy.backends import backend_of
from harness.cli.bench import add_endpoint_arguments
from harness.cli.flags import DEPLOYMENT_KEYS, add_json_argument, add_spec_arguments, spec_from
from harness.mlperf import accuracy
from harness.mlperf.accuracy import Accuracy, Reference
from harness.mlperf.accuracy_log import answers_of, read_accuracy_log, verify_test06
from harness.mlperf.external import connect_external
from harness.mlperf.progress import to_stderr
from harness.mlperf.rules import for_mlperf_run
from harness.results import RESULTS_FILE, read_results
from harness.sweep.accuracy_run import AccuracyRun
from harness.sweep.deployment import Groups
from harness.workload.load import load_workload
from harness.workload.workload import Workload
from splitserve.config.layout import Layout, parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import read_json, to_json
from splitserve.host import require_linux
from splitserve.output_folder import OutputFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--url", help="an endpoint to ask, in place of starting --layout")
    source.add_argument("--log", type=Path, help="run nothing: score this accuracy log")
    source.add_argument(
        "--from", dest="sweep", type=Path, metavar="DIR", help="a sweep: its spec and its winner"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the logs and scores go")
    parser.add_argument(
        "--reference", type=Path, metavar="PATH", help="an earlier run's folder or accuracy log"
    )
    parser.add_argument(
        "--target", type=float, choices=(99, 99.9), help="percent of the reference to reach"
    )
    parser.add_argument(
        "--dtype", choices=("int32", "int64"), help="of --log's token ids (default: found out)"
    )
    parts = parser.add_mutually_exclusive_group()
    parts.add_argument("--test06", action="store_true", help="run or check TEST06 alone")
    parts.add_argument("--no-test06", action="store_true", help="leave TEST06 out")
    add_endpoint_arguments(parser, None)
    add_spec_arguments(parser, DEPLOYMENT_KEYS)
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    result = _of_log(args, spec_from(args)) if args.log else _of_run(args)
    print(to_json(result) if args.json else _in_words(result), end="")
    return 1 if result.passed is False else 0


def _of_log(args: argparse.Namespace, spec: Spec) -> Accuracy:
    # Under a name of its own, since a submission needs a run's other logs too.
    out = accuracy.accuracy_folder(args.out, accuracy.SCORES_RECORD) if args.out else None
    entries = read_accuracy_log(args.log, args.dtype)
    if args.test06:
        test06 = verify_test06(
            entries, accuracy.eos_ids_of(spec), offline=spec.scenario == "offline"
        )
        result = accuracy.with_test06(Accuracy(spec=spec), test06)
    else:
        workload = load_workload(spec, by_turns=False)
        accuracy.check_scorable(workload)
        reference = _reference(args.reference, workload)
        result = accuracy.judge_answers(spec, workload, answers_of(entries), reference, args.target)
    if out:
        out.write(accuracy.SCORES_RECORD, to_json(result))
    return result


def _of_run(args: argparse.Namespace) -> Accuracy:
    if not args.url:
        require_linux("starting a layout", "score an endpoint with --url, or a log with --log")
    out = _run_folder(args)
    endpoint = layout = groups = None
    if args.url:
        endpoint, spec = connect_external(args.url, spec_from(args), "completions", to_stderr)
    else:
        spec, layout, groups = _what_to_start(args)
    if not backend_of(spec).runs_model:
        raise BadInput(
            f"the {spec.resolved_backend} backend has no model, so its answers cannot be scored"
        )
    workload = load_workload(spec, by_turns=False)
    spec = for_mlperf_run(spec, workload)
    if not args.test06:
        accuracy.check_scorable(workload)
    job = AccuracyRun(
        spec=spec,
        workload=workload,
        out=out,
        scores=not args.test06,
        test06=not args.no_test06,
        reference=_reference(args.reference, workload),
        target=args.target,
        max_streams=args.max_streams and math.ceil(args.max_streams),
        stall_s=args.stall_s,
        say=to_stderr,
    )
    with out.locked():
        if endpoint:
            return job.of_endpoint(endpoint)
        assert layout
        return job.of_layout(layout, groups)


def _run_folder(args: argparse.Namespace) -> OutputFolder:
    if args.out is None:
        raise BadInput("give a folder for the logs with --out")
    subfolders = [accuracy.TEST06_FOLDER] + ([] if args.test06 else [accuracy.ACCURACY_FOLDER])
    if not (args.reference or args.url or args.test06):
        subfolders.append(accuracy.REFERENCE_FOLDER)
    out = accuracy.accuracy_folder(args.out, accuracy.ACCURACY_RECORD, subfolders)
    if args.reference:
        reference = Path(os.path.realpath(args.reference))
        if reference == out.path or any(reference.is_relative_to(out.path / s) for s in subfolders):
            raise BadInput(
                f"this run would replace --reference {args.reference}: give another --out"
            )
    return out


def _what_to_start(args: argparse.Namespace) -> tuple[Spec, Layout, Groups]:
    swept = read_results(args.sweep) if args.sweep else None
    spec = spec_from(args, swept.spec if swept else None)
    layouts = spec.layouts
    if swept and layouts == swept.spec.layouts:
        if swept.best is None:
            raise BadInput(f"{args.sweep / RESULTS_FILE} has no winner: choose with --layout")
        layouts = (swept.best,)
    if len(layouts) != 1:
        raise BadInput("say what to score: one --layout, or --from, --url or --log")
    layout = parse_layout(layouts[0])
    is_as_swept = swept and structs.replace(spec, layouts=swept.spec.layouts) == swept.spec
    rows = swept.layouts if swept and is_as_swept else ()
    return spec, layout, next((row.groups for row in rows if row.layout == str(layout)), ()) or None


def _reference(path: Path | None, workload: Workload) -> Reference | None:
    if path is None:
        return None
    if not (record := path / accuracy.ACCURACY_RECORD).is_file():
        return Reference(str(path), answers_of(read_accuracy_log(path)))
    earlier = read_json(record, Accuracy)
    if earlier.workload_digest != workload.digest:
        raise BadInput(f"the reference in {path} was run with another workload")
    answers = answers_of(read_accuracy_log(path / accuracy.ACCURACY_FOLDER))
    return Reference(str(path), answers, earlier.spec if earlier.layout else None)


def _in_words(result: Accuracy) -> str:
    lines = []
    if scores := result.scores:
        lines.append(
            f"ROUGE-1 {scores.rouge1:.4f}  ROUGE-2 {scores.rouge2:.4f}  ROUGE-L {scores.rougeL:.4f}"
            f"  ROUGE-Lsum {scores.rougeLsum:.4f}  {scores.tokens_per_sample:.1f} tokens a sample"
            f"  ({scores.gen_num:,} samples, {result.basis})"
        )
        if result.reference:
            lines.append(f"Against {result.reference}, at {result.target:g}%:")
        for check in result.checks:
            most = "or more" if check.most is None else f"to {_figure(check.most)}"
            lines.append(
                f"  {'ok' if check.passed else 'FAILED':7}{check.name:18}{_figure(check.value):>10}"
                f"  (reference {_figure(check.reference)}, needs {_figure(check.least)} {most})"
            )
        if result.same_answers is not None:
            lines.append(f"{result.same_answers:,} of {scores.gen_num:,} answers are the same.")
    if result.test06:
        lines.append(result.test06.as_text().strip())
    word = {True: "PASSED", False: "FAILED", None: "NOT GATED"}[result.passed]
    return "\n".join(
        [*lines, *result.notes, word + ("" if result.official else " (unofficial)"), ""]
    )


def _figure(value: float) -> str:
    return f"{value:,.4f}".rstrip("0").rstrip(".")
