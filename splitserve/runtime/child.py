"""The life of a serving process: start, answer the supervisor, drain on SIGTERM, exit."""

import argparse
import asyncio
import logging
import os
import resource
import signal
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import msgspec
import uvloop

from splitserve.config.deployment import Deployment
from splitserve.errors import BadInput, RunFailed, SplitserveError
from splitserve.files import read_json
from splitserve.hub import locate
from splitserve.runtime.dynamo_settings import dynamo_environment
from splitserve.runtime.garbage import GarbageCollector
from splitserve.runtime.messages import Poll, Report

if TYPE_CHECKING:
    from splitserve.runtime.dynamo_adapter import Endpoint

CONTROL_FD = "SPLITSERVE_CONTROL_FD"
LISTEN_FD = "SPLITSERVE_LISTEN_FD"
RESTARTED = "SPLITSERVE_RESTARTED"
MAX_CONTROL_BYTES = 2**26
# Requests that were routed here just before we left discovery arrive within this time.
LAST_ARRIVALS_S = 0.3
_UNLISTED_S = 3

# Dynamo's messages about a request quote its schema, its fields and its answer. So of the code that
# sees requests, only what concerns models and workers is logged. The client is told the rest.
_DYNAMO_LOG = (
    "warn,dynamo_llm=off,dynamo_parsers=off,dynamo_parsers_v2=off,dynamo_renderer=off,"
    "dynamo_llm::discovery=warn,dynamo_llm::model_card=warn,mm_routing=off"
)

_log = logging.getLogger(__name__)


class Service(Protocol):
    async def run(self) -> None:
        """Serve. It ends only by failing."""

    async def drain(self) -> None:
        """Take no more work, and return once what was taken is done."""

    def report(self, poll: Poll) -> Report: ...


def is_restart() -> bool:
    return RESTARTED in os.environ


def run_child(
    make_service: Callable[[Deployment], Service],
    *,
    needs_weights: Callable[[Deployment], bool] | None = None,
) -> NoReturn:
    parser = argparse.ArgumentParser()
    parser.add_argument("--deployment", type=Path, required=True)
    path = parser.parse_args().deployment
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.captureWarnings(True)
    # Dynamo prints a traceback here for each request that we refuse. Logging keeps the real one.
    errors, sys.stderr = sys.stderr, open(os.devnull, "w")  # noqa: SIM115
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # several for each stream
    exit_code = 0
    try:
        deployment = read_json(path, Deployment)
        with_weights = needs_weights is not None and needs_weights(deployment)
        folder = locate(deployment.checkpoint, with_weights=with_weights)
        deployment = msgspec.structs.replace(deployment, checkpoint=str(folder))
        _set_dynamo_defaults(deployment)
        service = make_service(deployment)
        # Not `uvloop.run`, which would wait for every task and thread on the way out.
        uvloop.new_event_loop().run_until_complete(_live(service, deployment))
    except SplitserveError as error:
        print(f"error: {error}", file=errors)
        exit_code = error.exit_code
    except Exception:
        _log.exception("crashed")
        exit_code = 1
    errors.flush()
    os._exit(exit_code)  # Dynamo's and NIXL's threads do not survive an orderly interpreter exit


async def run_together(*parts: Awaitable[object]) -> None:
    """Run things that should never end, and raise as soon as one does."""
    tasks = [asyncio.ensure_future(part) for part in parts]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
    raise RunFailed("Dynamo's runtime shut down, as it does when it loses its discovery lease")


async def watch_registration(endpoint: "Endpoint", is_leaving: Callable[[], bool]) -> None:
    """Fail if discovery drops us: Dynamo never registers again, so only a restart helps."""
    if os.environ["DYN_DISCOVERY_BACKEND"] == "kubernetes":
        await asyncio.Future()  # it has no lease, and lists a pod only after its probe has passed
    client = await endpoint.client()
    missing_s = 0
    while missing_s <= _UNLISTED_S:
        await asyncio.sleep(1)
        missing_s = 0 if is_leaving() or endpoint.instance_id in client.ids() else missing_s + 1
    raise RunFailed("this process is no longer registered in discovery")


class BackgroundTasks:
    """Tasks that outlive the request that began them. asyncio itself keeps only weak references."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _set_dynamo_defaults(deployment: Deployment) -> None:
    if "DYN_DISCOVERY_BACKEND" not in os.environ:  # started by hand, with no supervisor or operator
        discovery_dir = Path(tempfile.gettempdir()) / f"splitserve-discovery-{os.getuid()}"
        for name, value in dynamo_environment(deployment.network, discovery_dir).items():
            os.environ.setdefault(name, value)
    if os.environ["DYN_DISCOVERY_BACKEND"] == "file" and "DYN_FILE_KV" in os.environ:
        _make_private(Path(os.environ["DYN_FILE_KV"]))
    defaults = {
        "DYN_REQUEST_PLANE": deployment.network.request_plane,
        "DYN_LOG": _DYNAMO_LOG,
        "DYN_SDK_DISABLE_ANSI_LOGGING": "1",
        # Where RUST_BACKTRACE is set, every refusal would otherwise capture and log a stack.
        "RUST_LIB_BACKTRACE": "0",
        # More threads than this only contend for the interpreter lock.
        "DYN_RUNTIME_NUM_WORKER_THREADS": str(min(4, max(1, len(os.sched_getaffinity(0)) // 4))),
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _make_private(folder: Path) -> None:
    """Whoever can read discovery finds the workers, and whoever can write it is sent prompts."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise BadInput(f"the discovery folder {folder} is another user's: set DYN_FILE_KV")
    folder.chmod(0o700)


async def _live(service: Service, deployment: Deployment) -> None:
    loop = asyncio.get_running_loop()
    terminated = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, terminated.set)

    async def drain() -> None:
        await terminated.wait()
        try:
            await asyncio.wait_for(service.drain(), deployment.deadlines.drain_s)
        except TimeoutError:
            _log.warning("requests were still running when the drain timed out")

    collector = GarbageCollector(lambda: service.report(Poll()).in_flight)
    parts = [service.run(), drain(), collector.run()]
    if CONTROL_FD in os.environ:
        parts.append(_answer_supervisor(service, int(os.environ[CONTROL_FD])))
    tasks = [asyncio.create_task(part) for part in parts]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


async def _answer_supervisor(service: Service, descriptor: int) -> None:
    """Returns when the supervisor has gone."""
    reader, writer = await asyncio.open_unix_connection(
        sock=socket.socket(fileno=descriptor), limit=MAX_CONTROL_BYTES
    )
    while line := await reader.readline():
        report = service.report(msgspec.json.decode(line, type=Poll))
        writer.write(msgspec.json.encode(report) + b"\n")
