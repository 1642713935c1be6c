"""Is a fleet of two kinds of GPU served as planned? On emulated workers, with default settings.

`plan` writes a folder, `deploy --from` turns that into a launcher, and `bench` offers what the
launcher starts 90% of the planned rate.
"""

import contextlib
import subprocess
import tempfile
from pathlib import Path

from benchmarks.planned_load import Case, fresh_row, printed
from benchmarks.table import record
from tests.deploy.endpoint import models, until
from tests.deploy.targets.written import two_free_ports

TRAFFIC = ("--workload", "1000:200", "--tpot-ms", "60")
FLEET = ("--device", "h200:3", "--device", "h100:2", "--layout", "2P@h100+3D@h200")


@contextlib.contextmanager
def launched(plan_folder, out):
    port = two_free_ports()
    how = ("--backend", "emulated", "--target", "shell", "--port", port)
    printed("deploy", "--from", plan_folder, *how, "--out", out)
    with subprocess.Popen([out / "launch.sh"], stdout=subprocess.DEVNULL) as launcher:
        try:
            url = f"http://127.0.0.1:{port}"
            until(lambda: models(url))
            yield url
        finally:
            launcher.terminate()


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, case = Path(name), Case("1000:200, TPOT 60 ms", TRAFFIC)
        plan = printed("plan", "--model", "llama2-70b", *TRAFFIC, *FLEET, "--out", folder / "plan")
        with launched(folder / "plan", folder / "launcher") as url:
            record("mixed_fleet", [fresh_row(case, plan["layouts"][0], url)])


if __name__ == "__main__":
    main()
