"""Best valid Server tokens/s through HTTP on two cores, against a tuned llama-server.

Model, prompts and bounds are those of examples/demo.toml. LoadGen shares the two cores with
whichever server it drives. Each way to run llama-server first works off a burst, and the fastest
goes on to the search, taking turns with our `2A`.
"""

import itertools
import os
import shutil
import tempfile
from pathlib import Path

from msgspec import structs

from benchmarks import llama_cpp, race
from benchmarks.engine_steps import Case, use_cores
from benchmarks.llama_server import Tuning, serving
from benchmarks.machine_limits import Limits
from benchmarks.table import Row, record
from deploy.launch import launched
from harness.models import config_of
from harness.resolve import localize, resolve
from harness.spec_file import read_spec
from harness.workload.load import load_workload
from splitserve.layout import parse_layout

SPEC = Path(__file__).parent.parent / "examples" / "demo.toml"
BURST = 32
MAX_NUM_TOKENS = 64


def main() -> None:
    llama_cpp.program("llama-server")
    use_cores(2, sorted(os.sched_getaffinity(0)))
    spec = structs.replace(read_spec(SPEC), port=0, precision=0.04)
    workload = load_workload(spec)
    shapes = (1, 2) if shutil.which("nginx") else (1,)
    bursts = {}
    for tuning in itertools.starmap(
        Tuning, itertools.product(llama_cpp.KINDS, ("on", "off"), shapes)
    ):
        with serving(tuning, MAX_NUM_TOKENS) as url:
            bursts[tuning] = race.burst_qps(str(tuning), url, spec, workload, BURST)
    tuning = max(bursts, key=bursts.__getitem__)

    deployment = localize(resolve(spec, parse_layout("2A"), workload, benchmark=True))
    with (
        tempfile.TemporaryDirectory() as state_dir,
        launched(deployment, Path(state_dir)) as running,
        serving(tuning, MAX_NUM_TOKENS) as url,
    ):
        urls = {"2A": running.url, str(tuning): url}
        bursts = [race.burst_qps("2A", running.url, spec, workload, BURST), bursts[tuning]]
        starts = {name: 0.9 * qps for name, qps in zip(urls, bursts, strict=True)}
        ours, peer = race.race(urls, starts, spec, workload).values()
        running.check()

    limits = Limits(config_of(spec))
    limits.measure()
    prompt, answer = round(workload.prompt_lens.mean()), workload.max_output_tokens
    request_s = prompt / limits.tokens_per_s(Case(True, prompt))
    request_s += (answer - 1) / limits.tokens_per_s(Case(False, 32))
    row = Row(
        f"Best valid Server tokens/s, two cores, {prompt}:{answer}",
        f"{race.figure(ours)} (`2A`)",
        f"{race.figure(peer)} ({tuning})",
        f"{2 * answer / request_s:.0f}",
        race.ratio(ours, peer),
        "1.3x",
        "measured",
    )
    record("server_peer", [row])


if __name__ == "__main__":
    main()
