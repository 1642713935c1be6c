"""Refit the GPU constants: `python -m harness.plan.fit.refit mlperf_results.csv`."""

import argparse
import sys
from pathlib import Path

from harness.plan.costs.fitted import FITTED_FILE, Fitted
from harness.plan.fit.fitting import fit
from harness.plan.fit.published import best_by_machine, read_rows, replays_of
from splitserve.errors import BadInput
from splitserve.files import write_json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="MLPerf's published results, as CSV")
    parser.add_argument("--out", type=Path, default=FITTED_FILE, help="default: the planner's own")
    args = parser.parse_args()
    try:
        rows = read_rows(args.results)
        constants = fit(replays_of(rows))
        write_json(args.out, Fitted(constants=constants, published=best_by_machine(rows)))
    except BadInput as error:
        sys.exit(str(error))
    for family, values in constants.items():
        print(f"{family:16} {values}")


if __name__ == "__main__":
    main()
