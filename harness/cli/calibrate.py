"""`splitserve calibrate`: fit the planner's step costs to the user's own measurements."""

import argparse
import re
import shlex
from pathlib import Path

from harness.cli.flags import PLAN_KEYS, add_json_argument, add_spec_arguments, spec_from
from harness.plan.costs.calibration import Calibration
from splitserve.errors import BadInput
from splitserve.files import read_json, to_json
from splitserve.output_folder import OutputFolder

_POOR_FIT = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_spec_arguments(
        parser, (key for key in (*PLAN_KEYS, "served_model_name") if key != "calibration")
    )
    sources = (
        "a sweep's or bench's folder, a LoadGen log, the JSON of aiperf or `vllm bench serve`, "
        "or a server's metrics: its URL, or dumps"
    )
    parser.add_argument("results", nargs="*", help=sources)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("calibration.json"),
        metavar="FILE",
        help="default: calibration.json",
    )
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    from harness.plan.calibrate.calibrating import calibrate
    from harness.plan.calibrate.measurements import read_measurements

    paths = args.results
    if args.spec and args.spec.suffix.lower() != ".toml":
        first = re.sub(r"\b(https?:)/", r"\1//", str(args.spec))  # as a Path, a URL lost a slash
        paths, args.spec = [first, *paths], None
    if not paths:
        raise BadInput(
            "calibrate needs measurements: give a sweep's folder, a client's results, or metrics"
        )
    file = args.out / "calibration.json" if args.out.is_dir() else args.out
    out = OutputFolder(file.parent, "calibrate", only=file.name)
    adopt = out.predates_record(file.name, lambda found: read_json(found, Calibration))
    out.check([file.name], adopt=adopt)
    measurements = read_measurements(paths, lambda base: spec_from(args, base))
    calibration, before, after = calibrate(measurements)
    out.write(file.name, to_json(calibration))
    if args.json:
        print(to_json(calibration), end="")
        return 0

    width = max(len(figure.name) for figure in before)
    print(f"{'':{width}}  {calibration.basis:>10}  {'predicted':>10}  {'calibrated':>10}")
    for old, new in zip(before, after, strict=True):
        values = (old.measured, old.predicted, new.predicted)
        print(f"{old.name:{width}}", *(f"{v:10,.{1 if v >= 10 else 3}f}" for v in values), sep="  ")
    correction = calibration.correction
    print(
        f"\nThe smallest step takes {correction.step_factor:.2f} times as long as predicted, and "
        f"further work {correction.work_factor:.2f} times.\nThe mean error on these runs was "
        f"{calibration.error_before:.1%}, and is now {calibration.error_after:.1%}."
    )
    if correction.split_factor != 1:
        print(f"In a split, every step takes {correction.split_factor:.2f} times as long again.")
    if calibration.error_after > _POOR_FIT:
        print("That is a poor fit: check the model, layout, workload and settings that ran.")
    print(f"Use it with: splitserve plan --calibration {shlex.quote(str(file))} ...")
    return 0
