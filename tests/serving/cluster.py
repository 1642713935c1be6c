"""Real deployments for tests and benchmarks, with a way to disturb them and to see them clean."""

import asyncio
import contextlib
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import msgspec

from deploy.launch import launched
from harness.resolve import localize, replan, resolve
from splitserve.config.deployment import Deadlines
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.serving.client import Completion, complete

HASTY = Deadlines(heartbeat_s=0.2, silence_s=1.5, frozen_s=3, call_s=1, read_s=2, lease_s=2)


class Cluster:
    def __init__(self, spec, deployment, running, folder):
        self.spec, self.deployment, self.running, self.folder = spec, deployment, running, folder
        self.url, self.status = running.url, running.status

    async def complete(self, prompt, max_tokens, *, model=None, **options):
        return await complete(
            self.url, model or self.deployment.model, prompt, max_tokens, **options
        )

    def begin(self, prompt, max_tokens, **options):
        """A task, and the completion that it is filling."""
        completion = Completion()
        work = self.complete(prompt, max_tokens, into=completion, **options)
        return asyncio.create_task(work), completion

    async def look(self):
        return await asyncio.to_thread(self.status)

    def workers(self, role=None):
        return [worker for worker in self.status().workers if role in (None, worker.role)]

    def total(self, counter, role=None):
        return sum(getattr(worker, counter) or 0 for worker in self.workers(role))

    async def resplit(self, layout):
        self.deployment = replan(self.spec, self.deployment, layout)
        await asyncio.to_thread(self.running.resplit, self.deployment)

    @contextlib.contextmanager
    def fault(self, name):
        """See faults/sitecustomize.py for the names."""
        switch = self.folder / "faults" / name
        for mark in switch.parent.glob("at-*"):
            mark.unlink()
        switch.touch()
        try:
            yield
        finally:
            switch.unlink()

    async def held_at(self, point):
        """The pid of a worker that a fault is holding there."""
        marks = await until(lambda: list((self.folder / "faults").glob(f"at-{point}-*")))
        return int(marks[0].name.rpartition("-")[2])

    async def whole(self, timeout_s=60):
        """Wait until every process serves, and the router uses every worker."""
        deadline = time.monotonic() + timeout_s
        while not _is_whole(status := await self.look()):
            assert time.monotonic() < deadline, status
            await asyncio.sleep(0.05)

    async def clean(self, timeout_s=20):
        """No block, lease, transfer or load is left, and a new request succeeds."""
        await self.whole()
        deadline = time.monotonic() + timeout_s
        while left := leftovers(await self.look()):
            assert time.monotonic() < deadline, left
            await asyncio.sleep(0.05)
        assert len((await self.complete([5, 6, 7], 3)).ids) == 3


def leftovers(status):
    left = {}
    for worker in status.workers:
        left[f"{worker.name} blocks"] = (worker.blocks_total or 0) - (worker.blocks_free or 0)
        for counter in ("in_flight", "queued", "leases", "transfers"):
            left[f"{worker.name} {counter}"] = getattr(worker, counter)
    for counter in (
        ("in_flight", "waiting", "queued_tokens", "held_tokens") if status.router else ()
    ):
        left[f"router {counter}"] = getattr(status.router, counter)
    return {name: count for name, count in left.items() if count != 0}


def _is_whole(status):
    router = status.router
    return status.ready and (
        router is None or router.prefill_workers + router.decode_workers == len(status.workers)
    )


async def until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        await asyncio.sleep(0.002)
    return value


@contextlib.contextmanager
def cluster(model, layout, *, deadlines=None, faults=False, benchmark=False, groups=None, **keys):
    """`keys` are the spec's."""
    spec = Spec(**{"model": str(model), "port": 0, "oversubscribe": True} | keys)
    deployment = localize(resolve(spec, parse_layout(layout), groups=groups, benchmark=benchmark))
    if deadlines:
        deployment = msgspec.structs.replace(deployment, deadlines=deadlines)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        (folder / "faults").mkdir()
        paths = filter(None, [str(Path(__file__).parent / "faults"), os.environ.get("PYTHONPATH")])
        added = {"PYTHONPATH": os.pathsep.join(paths), "FAULTS": f"{folder}/faults"}
        with mock.patch.dict(os.environ, added if faults else {}):
            running = stack.enter_context(launched(deployment, folder))
        try:
            yield Cluster(spec, deployment, running, folder)
        except Exception:
            for log in sorted(folder.glob("logs/*.log")):
                print(f"--- {log.name}\n{log.read_text()[-3000:]}")
            raise
