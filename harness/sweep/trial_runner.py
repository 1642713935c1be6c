"""Trials against one layout, which is started when the first one needs it."""

import math
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from time import monotonic

from msgspec import structs

from deploy.launch import Running, launched
from harness.mlperf.endpoint import Endpoint, warm_up
from harness.mlperf.job import Progress
from harness.mlperf.notes import on_prompts
from harness.mlperf.prefix_cache import with_runs_kept_apart
from harness.mlperf.progress import Say
from harness.mlperf.trial import TrialOptions, connect, run_trial
from harness.mlperf.verdict import Trial
from harness.resolve import localize
from harness.sweep.bottleneck import StatusSample, host_hit_rate, limited_by, stages_between
from harness.sweep.deadline import Deadline
from harness.sweep.deployment import streams_to_fill
from harness.workload.workload import Workload
from splitserve.config.deployment import Deployment
from splitserve.config.layout import Layout
from splitserve.config.spec import Spec
from splitserve.errors import RunFailed, SplitserveError
from splitserve.output_folder import unused_path
from splitserve.runtime.messages import DeploymentStatus

_SAMPLE_INTERVAL_S = 2.0
_SETTLE_S = 30.0  # for cancelled requests to leave; after that the layout is started again
_NOTICE_S = 1.0  # for the supervisor to notice a death that has already failed a request
_UNCOUNTED_SETTLE_S = 3.0  # where neither router nor workers count their requests


class TrialRunner:
    """Owns the layout's processes. Each trial finds them warm and idle."""

    def __init__(
        self, deployment: Deployment, workload: Workload, folder: Path, deadline: Deadline, say: Say
    ) -> None:
        self._deployment = deployment
        self._workload = workload
        self._folder = folder
        self._deadline = deadline
        self._say = say
        self._stack = ExitStack()
        self._live: tuple[Running, Endpoint] | None = None
        self.has_served = False  # the latest launch got as far as taking requests
        self.state_dir: Path | None = None  # of the latest launch
        self.startup_s: float | None = None

    @property
    def is_running(self) -> bool:
        return self._live is not None

    def close(self) -> None:
        self._live = None
        self._stack.close()

    def log_tails(self) -> list[str]:
        """The end of every process's log in the latest launch, each under its name."""
        return [
            f"==> {log.relative_to(self._folder)}\n"
            + log.read_bytes()[-8000:].decode(errors="replace")
            for log in (sorted(self.state_dir.glob("logs/*")) if self.state_dir else ())
        ]

    def run_trial(self, spec: Spec, qps: float, folder: Path, options: TrialOptions) -> Trial:
        if self._live and not self._settles(*self._live):
            self.close()
        if self._live is None:
            with self._deadline.clock.startup():
                self._live = self._start(spec)
        running, endpoint = self._live
        samples = [_sample(running.status())]

        def on_progress(now: Progress, num_queries: int) -> None:
            options.on_progress(now, num_queries)
            # The drain at a run's end would make every worker look idle.
            if not now.is_draining and monotonic() - samples[-1].at_s >= _SAMPLE_INTERVAL_S:
                samples.extend(_read(running))
                if now.is_warming:
                    del samples[:-1]

        watched = replace(
            options, on_progress=on_progress, max_streams=streams_to_fill(self._deployment)
        )
        trial = run_trial(endpoint, spec, self._workload, qps, folder, watched)
        if endpoint.keeps_runs_apart == "tag":  # a salt changes no prompt, and needs no word
            notes = (*trial.notes, *on_prompts(endpoint, self._workload))
            trial = structs.replace(trial, notes=notes)
        try:
            if trial.outcome in ("failed", "overloaded"):
                time.sleep(_NOTICE_S)
            running.check()
            after = running.status()
        except SplitserveError as error:
            self.close()
            reason = f"a process was lost in mid-trial: {' '.join(str(error).split())}"
            trial = structs.replace(
                trial, valid=False, outcome="failed", reason=reason, process_died=True
            )
        else:
            trial = structs.replace(
                trial,
                stages=stages_between(samples[0].stages, after.stages),
                host_hit_rate=host_hit_rate([samples[0], _sample(after)]),
                notes=trial.notes + (after.router.warnings if after.router else ()),
            )
            if len(samples) < 2:
                samples.append(_sample(after))
        return structs.replace(
            trial, limited_by=limited_by(trial, self._deployment.groups, samples)
        )

    def _start(self, spec: Spec) -> tuple[Running, Endpoint]:
        def progress(line: str) -> None:
            self._deadline.check()
            self._say(f"  {line}")

        self.has_served = False
        deployment = localize(self._deployment)
        start_s, self.state_dir = monotonic(), unused_path(self._folder, "launch")
        running = self._stack.enter_context(launched(deployment, self.state_dir, progress=progress))
        self.has_served = True
        endpoint = connect(running.url, spec)
        warm_up(endpoint, 2 * sum(pool.count for pool in deployment.layout.pools))
        warm_every_pair(endpoint, deployment.layout, self._deadline)
        if any(group.engine.prefix_caching for group in deployment.groups):
            caching = structs.replace(endpoint, caches_prefixes=True)
            endpoint = with_runs_kept_apart(caching, self._workload)
        self.startup_s = monotonic() - start_s
        self._settles(running, endpoint)
        return running, endpoint

    def _settles(self, running: Running, endpoint: Endpoint) -> bool:
        """Wait until nothing of the last trial is left to slow the next."""
        give_up_s = monotonic() + _SETTLE_S
        try:
            while not _is_idle(status := running.status()):
                self._deadline.check()
                if monotonic() > give_up_s:
                    return False
                time.sleep(0.1)
            if any(worker.in_flight is None for worker in status.workers):
                time.sleep(0 if status.router else _UNCOUNTED_SETTLE_S)
                warm_up(endpoint, len(status.workers))  # these wait behind whatever is left
            running.check()
        except RunFailed:
            return False
        return True


def warm_every_pair(endpoint: Endpoint, layout: Layout, deadline: Deadline) -> None:
    """The first transfer between two workers sets up their connection, which no trial should time.

    An idle router gives both pools' workers their turns in step, which repeats after lcm(P, D)
    requests. A one-token answer needs only one worker, so it shifts one pool's turns.
    """
    if layout.prefill is None:
        return
    counts = layout.prefill.count, layout.decode.count
    for _ in range(math.gcd(*counts)):
        for _ in range(math.lcm(*counts)):
            deadline.check()
            warm_up(endpoint, 1)
        warm_up(endpoint, 1, max_tokens=1)


def _sample(status: DeploymentStatus) -> StatusSample:
    return StatusSample(monotonic(), status.workers, status.stages)


def _read(running: Running) -> list[StatusSample]:
    try:
        return [_sample(running.status())]
    except RunFailed:
        return []  # the trial is about to fail, and `check` will say why


def _is_idle(status: DeploymentStatus) -> bool:
    return not (status.router and status.router.in_flight) and all(
        not worker.in_flight and worker.blocks_free == worker.blocks_total
        for worker in status.workers
    )
