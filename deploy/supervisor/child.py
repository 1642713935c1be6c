"""A child that is kept alive: restarted, with back-off, when it crashes or freezes."""

import asyncio
import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable
from pathlib import Path

from deploy.backends import backend_of
from deploy.supervisor.process import Launch, Process
from deploy.watchdog import POLL_S, Vitals, is_stopped
from splitserve.config.deployment import Deadlines, Deployment, WorkerGroup
from splitserve.errors import BadInput, RunFailed, SplitserveError
from splitserve.runtime.child import RESTARTED
from splitserve.runtime.messages import Poll, Report

_STARTING_POLL_S, _NVIDIA_STARTING_POLL_S = 0.05, 0.25
_FIRST_BACK_OFF_S = 0.1
_LONGEST_BACK_OFF_S = 30.0
# A child that has served this long has ended its run of crashes.
_STABLE_S = 3.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChildSettings:
    """What all of a supervisor's children share."""

    log_dir: Path
    mark: str
    deadlines: Deadlines
    restarts: bool
    progress: Callable[[str], None]


class Child:
    def __init__(self, name: str, launch: Launch, settings: ChildSettings) -> None:
        self.name = name
        self.state = "starting"
        self.restarts = 0
        self.failure: SplitserveError | None = None  # once set, it is not started again
        self.process: Process | None = None
        self._launch = launch
        self._settings = settings
        self._ready_at: float | None = None
        self._has_served = False
        self._stopping = asyncio.Event()
        self._drain_s = 0.0
        self._task = asyncio.create_task(self._keep_running())

    @property
    def is_stopping(self) -> bool:
        return self._stopping.is_set()

    async def ask(self, poll: Poll) -> Report | None:
        return await self.process.ask(poll) if self.process else None

    def state_in(self, report: Report | None) -> str:
        if report is None:
            return "silent"
        if report.ready:
            return "ready"
        is_stalled = report.worker.state == "stalled" if report.worker else not self._launch.is_ours
        return "stalled" if is_stalled else "waiting"

    async def stop(self, drain_s: float) -> None:
        """Let it finish its requests for so long. A later call can shorten the time."""
        self._drain_s = drain_s
        self._stopping.set()
        await asyncio.shield(self._task)

    async def _keep_running(self) -> None:
        back_off_s = _FIRST_BACK_OFF_S
        while not self._stopping.is_set():
            try:
                error = await self._run_once()
            except BadInput as refusal:
                error = refusal
            if error is None:
                break
            self.state = "down"
            if not (self._has_served and self._settings.restarts):
                self.failure = error
                break
            if self._ready_at and time.monotonic() - self._ready_at > _STABLE_S:
                back_off_s = _FIRST_BACK_OFF_S
            self._settings.progress(f"{error}; restarting it in {back_off_s:g} s")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), back_off_s)
            back_off_s = min(2 * back_off_s, _LONGEST_BACK_OFF_S)
            self.restarts += 1

    async def _run_once(self) -> SplitserveError | None:
        """How the run failed, or None if it was told to stop."""
        launch = self._launch
        if self.restarts:
            launch = dataclasses.replace(launch, environment=launch.environment | {RESTARTED: "1"})
        process = Process(launch, self._settings.log_dir / f"{self.name}.log", self._settings.mark)
        await process.start()
        self.process, self.state, self._ready_at = process, "starting", None
        watch = asyncio.create_task(self._until_frozen(process))
        others = [asyncio.create_task(event.wait()) for event in (process.exited, self._stopping)]
        await asyncio.wait([watch, *others], return_when=asyncio.FIRST_COMPLETED)
        fault = watch.result() if watch.done() else None
        for task in (watch, *others):
            task.cancel()
        may_be_busy = self.state == "stalled" and not launch.is_ours
        if self._stopping.is_set() and (self.state == "ready" or may_be_busy):
            await self._drain(process)
        self.process = None
        await process.end()
        if self._stopping.is_set():
            return None
        return self._explain(process, fault)

    async def _drain(self, process: Process) -> None:
        self.state, began = "draining", time.monotonic()
        if self._drain_s:
            process.terminate()
        while time.monotonic() - began < self._drain_s and not process.exited.is_set():
            if is_stopped(process.pid):
                return
            await asyncio.sleep(0.02)

    async def _until_frozen(self, process: Process) -> str:
        launch, fault = self._launch, None
        vitals = Vitals(self._settings.deadlines.frozen_s, launch.hung_s)
        starting_poll_s = _STARTING_POLL_S if launch.is_ours else _NVIDIA_STARTING_POLL_S
        while fault is None:
            began = time.monotonic()
            report = await process.ask(Poll())
            state = self.state_in(report)
            if state == "ready":
                self._ready_at, self._has_served = self._ready_at or time.monotonic(), True
            if self._ready_at:
                self.state = state
            period_s = POLL_S if self._ready_at else starting_poll_s
            await asyncio.sleep(max(began + period_s - time.monotonic(), 0))
            is_well = None if report is None else state != "stalled"
            fault = vitals.fault(process.pid, is_well, time.monotonic() - began)
        return fault

    def _explain(self, process: Process, fault: str | None) -> SplitserveError:
        code, where = process.exit_code or 0, f"(see {process.log.path})"
        if fault:
            return RunFailed(f"{self.name} {fault} {where}")
        if code < 0:
            hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
            return RunFailed(f"{self.name} died: {signal.strsignal(-code)}{hint} {where}")
        if code == 0:
            return RunFailed(f"{self.name} exited {where}")
        kind = BadInput if self._launch.is_ours and code == BadInput.exit_code else RunFailed
        return kind(f"{self.name} failed: {process.log.last_error()} {where}")


class WorkerChild(Child):
    def __init__(
        self,
        name: str,
        launch: Launch,
        settings: ChildSettings,
        *,
        deployment: Deployment,
        group: WorkerGroup,
        devices: tuple[str, ...],
        ports: range,
    ) -> None:
        super().__init__(name, launch, settings)
        self.group = group
        self.devices = devices
        self.ports = ports
        self._started_as = _start_settings(deployment, group)

    def can_stay_in(self, target: Deployment) -> bool:
        """Whether it is just what `target` would start."""
        return any(_start_settings(target, group) == self._started_as for group in target.groups)


def _start_settings(deployment: Deployment, group: WorkerGroup) -> object:
    fixed = backend_of(deployment).fixed_at_start(deployment, group)
    return group.pool.role, deployment.shape(group), fixed
