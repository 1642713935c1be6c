"""One run of the load generator against an endpoint."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import IO

import msgspec
import numpy as np

from harness.mlperf import rules
from harness.mlperf.endpoint import Endpoint, list_models, negotiate, served_name
from harness.mlperf.job import AUDIT_CONF, USER_CONF, ClientStats, Job, Mode, Progress
from harness.mlperf.logs import SUMMARY_FILE, read_summary
from harness.mlperf.user_conf import loadgen_model, loadgen_scenario, user_conf
from harness.mlperf.verdict import Trial, judge
from harness.models import bounds_of, checkpoint_of, config_of
from harness.workload.arrivals import arrival_times
from harness.workload.samples import samples_of
from harness.workload.workload import Workload
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import Spec
from splitserve.errors import BadInput, RunFailed
from splitserve.files import write_atomically

DEFAULT_MAX_STREAMS = 4096
TEST06_QUERIES = 100
_TEST06_SETTINGS = {
    "mode": 2,
    "accuracy_log_rng_seed": 720381539243781796,
    "accuracy_log_sampling_target": TEST06_QUERIES,
    "min_query_count": TEST06_QUERIES,
    "min_duration": 0,
    "sample_concatenate_permutation": 0,
}


@dataclass(frozen=True, kw_only=True)
class TrialOptions:
    """How a run is carried out, as opposed to what it asks."""

    stops_early: bool = False  # give up once too many queries are late to pass
    max_streams: int = DEFAULT_MAX_STREAMS  # in Offline and accuracy runs; Server has no limit
    waits_when_busy: bool = False
    stall_s: float | None = None
    # Called twice a second with the run's length. It may raise, which stops the run.
    on_progress: Callable[[Progress, int], None] = lambda *_: None


def connect(url: str, spec: Spec) -> Endpoint:
    listing = list_models(url)
    return negotiate(listing, served_name(listing, [spec.model, checkpoint_of(spec)]))


def run_trial(
    endpoint: Endpoint | str,
    spec: Spec,
    workload: Workload,
    qps: float,
    folder: Path,
    options: TrialOptions | None = None,
) -> Trial:
    """A performance run at `qps` (in Offline, the rate expected), with its logs in `folder`."""
    endpoint = connect(endpoint, spec) if isinstance(endpoint, str) else endpoint
    start_s = monotonic()
    stats = generate_load(endpoint, spec, workload, qps, folder, "performance", options)
    has_summary = stats.ending == "finished" and not is_replayed(spec, workload)
    summary = read_summary(folder / SUMMARY_FILE) if has_summary else None
    return judge(spec, workload, qps, stats, summary, wall_s=monotonic() - start_s)


def is_replayed(spec: Spec, workload: Workload) -> bool:
    """LoadGen's arrivals are always Poisson, so a trace is issued without it."""
    return workload.arrivals_s is not None and spec.scenario != "offline"


def generate_load(
    endpoint: Endpoint,
    spec: Spec,
    workload: Workload,
    qps: float,
    folder: Path,
    mode: Mode,
    options: TrialOptions | None = None,
) -> ClientStats:
    options = options or TrialOptions()
    is_timed = mode == "performance"
    num_queries = {"accuracy": len(workload), "test06": TEST06_QUERIES}.get(mode)
    num_queries = num_queries or rules.run_length(spec, workload, qps)
    if num_queries > rules.MAX_QUERIES:
        raise BadInput(
            f"a run at {qps:g} queries/s would have {num_queries:,} queries, "
            f"more than the limit of {rules.MAX_QUERIES:,}"
        )
    rows = _library_rows(spec, workload, num_queries) if is_timed else range(len(workload))
    replays = is_timed and is_replayed(spec, workload)
    folder.mkdir(parents=True, exist_ok=True)
    if not replays:
        _write_settings(spec, workload, qps, len(rows), mode, folder)
    bounds = bounds_of(spec) if is_timed and spec.scenario != "offline" else None
    gives_up = bounds is not None and options.stops_early
    with tempfile.TemporaryFile(dir=folder) as bodies:
        job = Job(
            spec=_with_absolute_checkpoint(spec),
            target=endpoint.target,
            mode=mode,
            loadgen_model=loadgen_model(spec),
            loadgen_scenario=loadgen_scenario(spec),
            schedule_seed=rules.SCHEDULE_SEED + spec.seed,
            bodies_fd=bodies.fileno(),
            samples=_write_bodies(endpoint, spec, workload, rows, bodies),
            replay_s=arrival_times(workload, qps, num_queries).tolist() if replays else None,
            bounds=bounds,
            max_late=rules.max_late(num_queries, spec.percentile) if gives_up else None,
            max_streams=None if bounds else options.max_streams,
            waits_when_busy=options.waits_when_busy,
            tokenizes_text=not is_timed and not endpoint.gives_ids,
            stall_s=options.stall_s or _usual_stall_s(spec),
        )
        return _run_generator(job, folder, lambda now: options.on_progress(now, num_queries))


def _usual_stall_s(spec: Spec) -> float:
    """Well beyond any silence within the bounds, even if 100 tokens come in one chunk."""
    bounds = bounds_of(spec)
    return max(60.0, 10 * bounds.ttft_ms / 1000, 300 * bounds.tpot_ms / 1000)


def _with_absolute_checkpoint(spec: Spec) -> Spec:
    folder = Path(checkpoint_of(spec)).expanduser()
    if not folder.exists():
        return spec
    return msgspec.structs.replace(spec, checkpoint=str(folder.resolve()))


def _library_rows(spec: Spec, workload: Workload, num_queries: int) -> range | list[int]:
    """The workload's rows that LoadGen draws from. It uses each one equally often."""
    if rules.run_rules(spec, workload).whole_passes:
        return range(len(workload))
    if is_replayed(spec, workload):
        return [query % len(workload) for query in range(num_queries)]
    # A file may be sorted, so a run shorter than the file takes a fair draw and not its head.
    shuffled = np.random.RandomState(spec.seed).permutation(len(workload))
    rows: list[int] = np.resize(shuffled, num_queries).tolist()
    return rows


def _write_settings(
    spec: Spec, workload: Workload, qps: float, num_samples: int, mode: Mode, folder: Path
) -> None:
    prefix = f"{loadgen_model(spec)}.{loadgen_scenario(spec)}"
    write_atomically(
        folder / USER_CONF,
        user_conf(spec, qps, rules.run_rules(spec, workload))
        + f"{prefix}.performance_sample_count_override = {num_samples}\n"
        + f"{prefix}.sample_concatenate_permutation = 1\n",
    )
    if mode == "test06":
        lines = (f"*.*.{key} = {value}\n" for key, value in _TEST06_SETTINGS.items())
        write_atomically(folder / AUDIT_CONF, "".join(lines))


def _write_bodies(
    endpoint: Endpoint, spec: Spec, workload: Workload, rows: range | list[int], file: IO[bytes]
) -> list[tuple[int, int, int | None]]:
    """Encode every request beforehand, so that sending one is a read and a write."""
    from harness.workload.tokenizer import load_tokenizer

    try:
        vocab_size = config_of(spec).vocab_size
    except UnsupportedModel:
        vocab_size = load_tokenizer(spec).vocab_size
    samples = samples_of(workload, spec, vocab_size)
    tokenizer = None if endpoint.takes_ids else load_tokenizer(spec)
    places = {}
    for row in dict.fromkeys(rows):
        sample = samples[row]
        ids = sample.token_ids
        prompt = tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else ids
        body = endpoint.body(prompt, sample.max_tokens, sample.ignore_eos)
        places[row] = (file.tell(), len(body), sample.max_tokens if sample.ignore_eos else None)
        file.write(body)
    file.flush()
    return [places[row] for row in rows]


def _run_generator(job: Job, folder: Path, on_progress: Callable[[Progress], None]) -> ClientStats:
    decode = msgspec.json.Decoder(Progress | ClientStats).decode
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "harness.mlperf.generator"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            cwd=folder,
            pass_fds=[job.bodies_fd],
            process_group=0,  # Ctrl-C is ours to act on
        ) as child,
    ):
        assert child.stdin and child.stdout
        try:
            child.stdin.write(msgspec.json.encode(job) + b"\n")
            child.stdin.flush()
            for line in child.stdout:
                message = decode(line)
                if isinstance(message, ClientStats):
                    return message
                on_progress(message)
        except BrokenPipeError:
            pass
        finally:
            child.kill()
        errors.seek(0)
        last_words = errors.read().decode(errors="replace").strip().splitlines()[-1:]
        raise RunFailed(f"the load generator died: {last_words[0] if last_words else child.wait()}")


Conduct = TrialOptions  # the former name, until the benchmarks have changed over
