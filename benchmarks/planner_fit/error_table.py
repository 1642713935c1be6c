"""The planner's left-out errors: `python -m benchmarks.planner_fit.error_table FOLDER`."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.planner_fit import mlperf_table, serving_table
from benchmarks.planner_fit.cross_validation import (
    LEFT_OUT,
    Published,
    errors_of,
    left_out_constants,
    left_out_edges,
)
from benchmarks.planner_fit.fitting import Fitter
from benchmarks.planner_fit.peer import peer_errors
from benchmarks.planner_fit.serving_results import ServingReplay
from benchmarks.planner_fit.serving_table import Predictions, edge_errors
from harness.plan.costs.fitted import Constants, fitted
from splitserve.errors import BadInput


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has mlperf_results.csv, serving and serving-2")
    parser.add_argument("--no-peer", action="store_true", help="leave aiconfigurator-core out")
    args = parser.parse_args()
    try:
        published = Published(args.folder)
    except BadInput as error:
        parser.error(str(error))
    _say("Fitting without each GPU, and without each family")
    fitter, num_serving = Fitter(published.replays, fitted().fit), len(published.serving)
    left_out = {way: left_out_constants(fitter, way) for way in LEFT_OUT}
    _say("Repeating InferenceX's runs")
    predictions = ours(published.serving, {way: left_out[way][:num_serving] for way in LEFT_OUT})
    if not args.no_peer:
        _say("Asking aiconfigurator-core")
        predictions.append(Predictions("aiconfigurator-core", peer_errors(published.serving)))
    print(serving_tables(published, predictions), flush=True)

    _say("Repeating MLPerf's runs")
    comparisons = mlperf_table.compare(published.mlperf, left_out["GPU"][num_serving:])
    print(f"MLPerf's results.\n\n{mlperf_table.table(comparisons)}", end="")


def ours(
    replays: Sequence[ServingReplay], left_out: Mapping[str, Sequence[Constants]]
) -> list[Predictions]:
    errors = {way: errors_of(replays, constants) for way, constants in left_out.items()}
    predictions = []
    for way, constants in left_out.items():
        edges = left_out_edges(replays, way, list(errors.values()))
        ends = edge_errors(replays, constants, edges)
        predictions.append(Predictions(f"{way} left out", errors[way], ends))
    stored = [replay.constants_in(fitted().fit) for replay in replays]
    return [*predictions, Predictions("in sample", errors_of(replays, stored))]


def serving_tables(published: Published, predictions: Sequence[Predictions]) -> str:
    num_older = len(published.older)
    return "\n".join(
        f"InferenceX's results of {name} models.\n\n"
        + serving_table.table(published.serving[part], [each.of(part) for each in predictions])
        for name, part in (("older", slice(num_older)), ("newer", slice(num_older, None)))
    )


def _say(doing: str) -> None:
    print(f"{doing}...", file=sys.stderr)


if __name__ == "__main__":
    main()
