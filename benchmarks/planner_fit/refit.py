"""Refit the GPU constants and the error edges: `python -m benchmarks.planner_fit.refit FOLDER`."""

import argparse
from pathlib import Path

from benchmarks.planner_fit.cross_validation import (
    LEFT_OUT,
    Published,
    edges_of,
    errors_of,
    left_out_constants,
)
from benchmarks.planner_fit.fitting import Fitter
from benchmarks.planner_fit.mlperf_results import best_by_machine
from harness.plan.costs.fitted import FITTED_FILE, Fitted, fitted
from splitserve.errors import BadInput
from splitserve.files import write_json


def refit(published: Published) -> Fitted:
    fitter, serving = Fitter(published.replays, fitted().fit), published.serving
    left_out = (left_out_constants(fitter, way)[: len(serving)] for way in LEFT_OUT)
    errors = [errors_of(serving, constants) for constants in left_out]
    checked = {(replay.spec.device, replay.kernels) for replay in published.replays}
    return Fitted(
        fit=fitter.fit,
        edges=edges_of(serving, errors),
        checked=tuple(sorted(checked)),
        published=best_by_machine(published.mlperf_rows),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has mlperf_results.csv, serving and serving-2")
    parser.add_argument("--out", type=Path, default=FITTED_FILE, help="default: the planner's own")
    args = parser.parse_args()
    try:
        found = refit(Published(args.folder))
        write_json(args.out, found)
    except BadInput as error:
        parser.error(str(error))
    print(found.fit.common, found.edges, sep="\n")


if __name__ == "__main__":
    main()
