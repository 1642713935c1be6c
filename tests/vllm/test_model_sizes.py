"""The counts that the planner's layers are held to are transformers' own."""

import json
import subprocess
from pathlib import Path

from tests.harness.plan.costs.small_models import CONFIGS, COUNTS, Counts


def test_transformers_counts_what_is_recorded(vllm_python):
    script = Path(__file__).with_name("count_model.py")
    done = subprocess.run(
        [vllm_python, script], input=json.dumps(CONFIGS), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    counted = json.loads(done.stdout.splitlines()[-1])
    assert {family: Counts(*each) for family, each in counted.items()} == COUNTS
