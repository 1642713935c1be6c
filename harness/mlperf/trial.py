"""One run of the load generator against an endpoint."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import msgspec

from harness.mlperf import rules
from harness.mlperf.bodies import write_bodies
from harness.mlperf.endpoint import Endpoint, negotiate
from harness.mlperf.job import (
    AUDIT_CONF,
    USER_CONF,
    ClientStats,
    ClosedLoop,
    Job,
    Mode,
    Progress,
    WhenBusy,
)
from harness.mlperf.listing import list_models, served_name
from harness.mlperf.logs import SUMMARY_FILE, read_summary
from harness.mlperf.sessions import draw_turns
from harness.mlperf.user_conf import loadgen_model, loadgen_scenario, user_conf
from harness.mlperf.verdict import Trial, judge, load_in_words
from harness.models import bounds_of, checkpoint_of
from harness.workload.arrivals import arrival_times, query_rows
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput, RunFailed
from splitserve.files import write_atomically

DEFAULT_MAX_STREAMS = 4096
TEST06_QUERIES = 100
_CLOSED_LOOP_SAMPLES = 1024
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
    """The load generator's own settings, which are not part of the spec."""

    stops_early: bool = False  # give up once the run cannot be valid
    max_streams: int = DEFAULT_MAX_STREAMS  # in Offline and accuracy runs; Server has no limit
    waits_when_busy: bool = False  # send a query again after HTTP 429 or 503
    stall_s: float | None = None
    # Called twice a second with the run's length. It may raise, which stops the run.
    on_progress: Callable[[Progress, int], None] = lambda *_: None


def connect(url: str, spec: Spec) -> Endpoint:
    listing = list_models(url, "completions")
    name = spec.served_model_name or served_name(listing, [spec.model, checkpoint_of(spec)])
    return negotiate(listing, name)


def run_trial(
    endpoint: Endpoint | str,
    spec: Spec,
    workload: Workload,
    qps: float,
    folder: Path,
    options: TrialOptions | None = None,
) -> Trial:
    """A performance run at `qps`, with its logs in `folder`.

    In Offline, `qps` is the rate expected. A closed loop does not use it.
    """
    endpoint = connect(endpoint, spec) if isinstance(endpoint, str) else endpoint
    start_s = monotonic()
    stats = generate_load(endpoint, spec, workload, qps, folder, "performance", options)
    is_whole = stats.ending == "finished" and stats.num_done == stats.num_issued
    has_summary = is_whole and not (rules.num_clients(spec) or rules.is_replayed(spec, workload))
    return judge(
        spec,
        workload,
        qps,
        stats,
        read_summary(folder / SUMMARY_FILE) if has_summary else None,
        prefix_caching=endpoint.caches_prefixes,
        wall_s=monotonic() - start_s,
    )


def num_queries_of(spec: Spec, workload: Workload, qps: float) -> int:
    if rules.num_clients(spec):
        return rules.closed_loop_queries(spec)
    return rules.run_length(spec, workload, qps)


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
    num_queries = num_queries or num_queries_of(spec, workload, qps)
    if num_queries > rules.MAX_QUERIES:
        raise BadInput(
            f"a run {load_in_words(qps, spec)} would have {num_queries:,} queries, "
            f"more than the limit of {rules.MAX_QUERIES:,}"
        )
    replays = is_timed and rules.is_replayed(spec, workload)
    closed_loop = turns = None
    if is_timed and (num_clients := rules.num_clients(spec)):
        closed_loop = ClosedLoop(num_clients, num_queries, spec.min_duration_s or 0.0)
    if is_timed and spec.sessions:
        workload, turns = draw_turns(spec, workload)
    is_drawn = is_timed and not turns
    rows = _library_rows(spec, workload, num_queries) if is_drawn else range(len(workload))
    folder.mkdir(parents=True, exist_ok=True)
    if not (replays or closed_loop):
        _write_settings(spec, workload, qps, len(rows), mode, folder)
    bounds = bounds_of(spec) if is_timed and spec.scenario != "offline" else None
    gives_up = bounds is not None and options.stops_early and not closed_loop
    when_busy: WhenBusy = "stop" if options.stops_early else "drop"
    with tempfile.TemporaryFile(dir=folder) as file:
        job = Job(
            spec=_with_absolute_checkpoint(spec),
            target=endpoint.target,
            mode=mode,
            loadgen_model=loadgen_model(spec),
            loadgen_scenario=loadgen_scenario(spec),
            schedule_seed=rules.SCHEDULE_SEED + spec.seed,
            num_samples=len(rows),
            bodies=write_bodies(endpoint, spec, workload, rows, file, is_timed=is_timed),
            replay_s=arrival_times(workload, qps, num_queries).tolist() if replays else None,
            closed_loop=closed_loop,
            turns=turns,
            bounds=bounds,
            max_late=rules.max_late(num_queries, spec.percentile) if gives_up else None,
            max_streams=None if bounds else options.max_streams,
            when_busy="retry" if options.waits_when_busy or closed_loop else when_busy,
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
    if spec.concurrency and spec.min_duration_s:  # the run's length is not known beforehand
        num_queries = max(num_queries, min(len(workload), _CLOSED_LOOP_SAMPLES))
    if not spec.concurrency and rules.run_rules(spec, workload).whole_passes:
        return range(len(workload))
    if rules.is_replayed(spec, workload):
        return [query % len(workload) for query in range(num_queries)]
    rows: list[int] = query_rows(workload, spec.seed, num_queries).tolist()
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
            pass_fds=[job.bodies.fd],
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
        last_line = errors.read().decode(errors="replace").strip().splitlines()[-1:]
        raise RunFailed(f"the load generator died: {last_line[0] if last_line else child.wait()}")
