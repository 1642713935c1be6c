"""Rewrite the built-in lengths: `SPLITSERVE_TEST_DATA=DIR python -m benchmarks.derive_quantiles`"""

import os
import sys
from pathlib import Path

import msgspec
import numpy as np

from harness.workload.mlperf_sets import QUANTILES_FILE, Quantiles

# Every hundredth, and finer in the upper tail, which decides a 99th percentile.
_LEVELS = [*(n / 100 for n in range(99)), *(n / 1000 for n in range(990, 1000)), 0.9995, 0.9999, 1]
_DASHBOARD = "openshift-psap/performance-dashboard (Apache-2.0)"
_TABLES = {
    "openorca_prompts": ("openorca_24576_lengths.csv", "input_length", _DASHBOARD),
    "openorca_answers": (
        "openorca_generated_lengths_test06.csv",
        "generated_length_median",
        "Llama-2-70B's own answers, in the TEST06 logs of MLCommons' results repositories",
    ),
    "cnndm_prompts": ("cnndm_13368_lengths.csv", "input_length", _DASHBOARD),
}


def derive(data: Path) -> str:
    lines = []
    for name, (file, column, source) in _TABLES.items():
        lengths = np.genfromtxt(data / "lengths" / file, delimiter=",", names=True)[column]
        table = Quantiles(
            source=source,
            mean=round(float(lengths.mean()), 2),
            levels=_LEVELS,
            tokens=np.quantile(lengths, _LEVELS).round(1).tolist(),
        )
        lines.append(f'"{name}": {msgspec.json.encode(table).decode()}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    if "SPLITSERVE_TEST_DATA" not in os.environ:
        sys.exit("SPLITSERVE_TEST_DATA does not name the folder of reference data")
    QUANTILES_FILE.write_text(derive(Path(os.environ["SPLITSERVE_TEST_DATA"])))
