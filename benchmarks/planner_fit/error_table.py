"""The planner's left-out errors: `python -m benchmarks.planner_fit.error_table FOLDER`."""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks.planner_fit import mlperf_table, serving_table
from benchmarks.planner_fit.cross_validation import (
    LEFT_OUT,
    Published,
    errors_of,
    left_out_constants,
    left_out_edges,
)
from benchmarks.planner_fit.fitting import Fitter
from benchmarks.planner_fit.peer import peer_figures
from harness.plan.costs.fitted import fitted
from splitserve.errors import BadInput


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has mlperf_results.csv and serving/measured.csv")
    parser.add_argument("--no-peer", action="store_true", help="leave aiconfigurator-core out")
    args = parser.parse_args()
    try:
        published = Published(args.folder)
    except BadInput as error:
        parser.error(str(error))
    serving = published.serving
    fitter, predictions = Fitter(published.replays, fitted().fit), []
    constants = {way: left_out_constants(fitter, way, serving) for way in LEFT_OUT}
    all_errors = [errors_of(serving, each) for each in constants.values()]
    for way in LEFT_OUT:
        _say(f"Leaving out each {way}")
        edges = left_out_edges(serving, way, all_errors)
        predictions.append(serving_table.ours(f"{way} left out", serving, constants[way], edges))
    stored = [replay.constants_in(fitted().fit) for replay in serving]
    edges = [fitted().edges] * len(serving)
    predictions.append(serving_table.ours("in sample", serving, stored, edges))
    if not args.no_peer:
        _say("Asking aiconfigurator-core")
        errors = np.array([peer_figures(replay) - replay.measured for replay in serving])
        predictions.append(serving_table.Predictions("aiconfigurator-core", errors))
    print(f"InferenceX's results; {published.num_inexpressible} more have a layout with no name.\n")
    print(serving_table.table(serving, predictions), flush=True)

    _say("Repeating MLPerf's runs")
    left_out = left_out_constants(fitter, "GPU", published.mlperf)
    print("MLPerf's results.\n")
    print(mlperf_table.table(mlperf_table.compare(published.mlperf, left_out)), end="")


def _say(doing: str) -> None:
    print(f"{doing}...", file=sys.stderr)


if __name__ == "__main__":
    main()
