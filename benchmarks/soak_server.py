"""The soak's deployment, under a supervisor that is a process of its own and so can be a victim."""

import asyncio
import contextlib
import functools
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import psutil

from deploy.launch import launched
from deploy.supervisor.control import ask_supervisor
from harness.resolve import localize, replan, resolve
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import RunFailed
from splitserve.runtime.messages import DeploymentStatus
from splitserve.runtime.ports import reserve_port
from tests.serving.cluster import HASTY

LAYOUT = "2P+2D"
_PATIENCE_S = 90


class Server:
    def __init__(self, model: Path, state_dir: Path) -> None:
        self.model, self.state_dir = model, state_dir
        self._reserved = reserve_port()
        self.url = f"http://127.0.0.1:{self._reserved.getsockname()[1]}"
        self.start()

    def start(self) -> None:
        port = self.url.rpartition(":")[2]
        command = [sys.executable, "-m", __name__, str(self.model), str(self.state_dir), port]
        self.supervisor = subprocess.Popen(command, cwd=Path(__file__).parent.parent)

    async def kill(self) -> list[str]:
        """`kill -9` the supervisor, and name the processes that outlive it."""
        family = psutil.Process(self.supervisor.pid).children(recursive=True)
        self.supervisor.kill()
        self.supervisor.wait()
        deadline = time.monotonic() + 15
        while (alive := [*filter(_is_alive, family)]) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        return [" ".join(process.cmdline()) for process in alive]

    async def status(self, new_layout: str | None = None) -> DeploymentStatus:
        return await asyncio.to_thread(ask_supervisor, self.state_dir, new_layout)

    async def whole(self) -> DeploymentStatus:
        """Wait until every process serves, and the router uses every worker."""
        deadline, status = time.monotonic() + _PATIENCE_S, None
        while time.monotonic() < deadline:
            with contextlib.suppress(RunFailed):
                status = await self.status()
                router = status.router
                num_used = router.prefill_workers + router.decode_workers if router else 0
                if status.ready and num_used == len(status.workers):
                    return status
            await asyncio.sleep(0.1)
        raise TimeoutError(f"the deployment never became whole: {status}")


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _supervise(model: str, state_dir: str, port: str) -> None:
    """`serve`, with short deadlines and pools small enough to preempt and evict."""
    pools = {"kv_blocks": 42, "block_size": 16, "max_num_tokens": 64}
    spec = Spec(model=model, port=int(port), oversubscribe=True, prefix_caching=True, **pools)
    deployment = localize(resolve(spec, parse_layout(LAYOUT)))
    deployment = msgspec.structs.replace(deployment, deadlines=HASTY)
    with launched(deployment, Path(state_dir), replan=functools.partial(replan, spec)):
        while True:
            signal.pause()


if __name__ == "__main__":
    _supervise(*sys.argv[1:])
