"""One deployment on two machines, with real etcd, NATS, NIXL over TCP and an API key.

The first machine has etcd, NATS, a router and a frontend, and prefill. The second has decode
and another router. The tests run in order on one deployment, and each leaves it serving.
"""

import base64
import contextlib
import json
import os
import shutil
import signal
import sys
from http.client import HTTPConnection
from itertools import chain, islice
from pathlib import Path

import pytest

from deploy.supervisor.control import ask_supervisor
from splitserve.engine.load import load_runner
from splitserve.engine.runner import Chunk, Sampling
from splitserve.runtime.api_key import KEY_VARIABLE
from tests.deploy.endpoint import Refused, models, stream, tokens, until
from tests.deploy.machines import start_etcd, start_nats, two_machines

KEY = "the right key"
PROMPT = [3 + 7 * index % 250 for index in range(200)]
LONG = 800  # tokens of an answer that is still under way when the test next acts


class Deployment:
    def __init__(self, folder, model, request_plane):
        self.folder, self.model, self._plane = folder, str(model), request_plane
        self.first, self.second = two_machines(folder)
        self.doors = [
            (f"http://{self.first.address}:8000", KEY),
            ("http://127.0.0.1:8000", KEY),
        ]

    def start(self):
        self.etcd, self.nats = start_etcd(self.first), start_nats(self.first)
        self.serve(self.first, "first", "router", "prefill", host=self.first.address)
        self.serve(self.second, "second", "router")
        self.decode = self.serve(self.second, "decode", "decode")
        until(lambda: all(self.second.call(models, *door) for door in self.doors))
        until(lambda: self.serves(self.ask(tokens, 0, 2)))  # each frontend has found each router

    def serve(self, machine, name, *parts, host="127.0.0.1", **changed):
        options = {
            "model": self.model,
            "layout": "1P+1D",
            "devices": 2,
            "etcd": f"http://{self.first.address}:2379",
            "nats": f"nats://{self.first.address}:4222",
            "request-plane": self._plane,
            "advertise": machine.address,
            "host": host,
            "state-dir": self.folder / name,
        } | changed
        flags = [f"--{flag}={value}" for flag, value in options.items()]
        command = [Path(sys.executable).with_name("splitserve"), "serve", "--oversubscribe", *flags]
        # The two machines share a kernel, through which UCX would otherwise copy the KV.
        environment = {KEY_VARIABLE: KEY, "UCX_TLS": "tcp"}
        return machine.start(name, command + [f"--only={part}" for part in parts], environment)

    def status(self, name):
        return ask_supervisor(self.folder / name)

    def ask(self, how, door, count, **options):
        """From the second machine."""
        url, key = self.doors[door]
        return self.second.call(how, url, self.model, PROMPT, count, **{"key": key} | options)

    def serves(self, expected, doors=(0, 1)):
        """Whether both routers answer at these doors, by a transfer. Wrong tokens fail the test.

        A frontend takes the routers in turn.
        """

        def counts():
            completed = [router.completed if router else None for router in self.routers()]
            return [*completed, self.status("decode").workers[0].transfers_done]

        with contextlib.suppress(Refused, OSError):
            if None not in (before := counts()):
                for door in doors * 2:
                    assert self.ask(tokens, door, len(expected)) == expected
                first, second, transfers = before
                each = len(doors)
                return counts() == [first + each, second + each, transfers + 2 * each]
        return False

    def registered(self):
        """The key of each endpoint in etcd."""
        start, end = (
            base64.b64encode(key).decode() for key in (b"v1/instances/", b"v1/instances0")
        )
        query = json.dumps({"key": start, "range_end": end, "keys_only": True})

        def ask():
            with contextlib.closing(HTTPConnection(self.first.address, 2379)) as connection:
                connection.request("POST", "/v3/kv/range", query)
                return json.load(connection.getresponse())

        return {entry["key"] for entry in self.first.call(ask).get("kvs", ())}

    def restarts(self):
        statuses = [self.status(name) for name in ("first", "second", "decode")]
        processes = [each for status in statuses for each in (*status.workers, *status.processes)]
        return [process.restarts for process in processes]

    def routers(self):
        return [self.status(name).router for name in ("first", "second")]

    def routers_see(self, **counts):
        return all(shows(router, counts) for router in self.routers())

    def dispatcher_sees(self, **counts):
        return any(shows(router, counts) for router in self.routers())


def shows(router, counts):
    return router and all(getattr(router, name) == count for name, count in counts.items())


@pytest.fixture(scope="module")
def expected(tiny_model):
    """What the engine gives by itself, in this process."""
    runner = load_runner(tiny_model, weights="bf16", num_blocks=256, block_size=16)
    blocks, known, start = list(range(256)), list(PROMPT), 0
    while len(known) < len(PROMPT) + LONG:
        chunk = Chunk(known[start:], start, blocks, Sampling(temperature=0))
        start = len(known)
        known += runner.run([chunk])
    return known[len(PROMPT) :]


@contextlib.contextmanager
def deployed(folder, model, request_plane):
    deployment = Deployment(folder, model, request_plane)
    try:
        deployment.start()
        yield deployment
    finally:
        deployment.second.close()
        deployment.first.close()


@pytest.fixture(scope="module")
def both(tmp_path_factory, tiny_model):
    with deployed(tmp_path_factory.mktemp("machines"), tiny_model, "nats") as deployment:
        yield deployment


@pytest.mark.parametrize("door", [0, 1])
def test_tokens_are_exact_through_either_router_and_the_kv_crosses_the_cable(both, expected, door):
    crossed, received = both.second.bytes_received(), both.status("decode").workers[0]
    assert both.serves(expected[:40], (door,))
    kv_bytes = both.status("decode").workers[0].kv_bytes_received - received.kv_bytes_received
    assert both.second.bytes_received() - crossed > kv_bytes > 0


@pytest.mark.parametrize("key", [None, "a wrong key"])
@pytest.mark.parametrize("door", [0, 1])
def test_a_wrong_key_is_refused(both, door, key):
    with pytest.raises(Refused, match=r"401.*invalid_api_key"):
        both.ask(tokens, door, 5, key=key)


@pytest.mark.parametrize("door", [0, 1])
def test_one_router_keeps_the_books_for_both(both, expected, door):
    until(lambda: both.dispatcher_sees(num_routers=2, held_tokens=0))
    [worker] = both.status("decode").workers
    with stopped(worker.pid):  # so that the request stays
        answer = both.ask(stream, door, 20)
        until(lambda: both.dispatcher_sees(num_routers=2, held_tokens=len(PROMPT)), 10)
        assert sorted(router.in_flight for router in both.routers()) == [0, 1]
    assert list(answer) == expected[:20]
    until(lambda: both.routers_see(held_tokens=0, queued_tokens=0))


def test_a_router_with_the_checkpoint_at_another_path_is_refused(both, expected):
    copy = shutil.copytree(both.model, both.folder / "copy")
    assert both.serve(both.second, "third", "router", checkpoint=copy, port=0).wait(60) == 2
    said = (both.folder / "third.log").read_text()
    assert f"this one has it at {copy}, and another at {both.model}" in said
    assert both.serves(expected[:20])


def test_a_short_restart_of_etcd_interrupts_nothing(both, expected):
    before = both.registered()
    both.etcd.kill()
    both.etcd.wait()
    assert both.serves(expected[:20])
    both.etcd = start_etcd(both.first)
    assert both.registered() == before
    assert both.serves(expected[:20])


def test_a_worker_joins_and_another_leaves_under_a_stream(both, expected):
    joined = both.serve(both.first, "joined", "decode")
    until(lambda: both.routers_see(decode_workers=2))
    answers = []
    while not both.status("joined").workers[0].transfers_done:
        assert len(answers) < 10
        rest = both.ask(stream, 1, LONG)
        answers.append(chain(list(islice(rest, 3)), rest))
    joined.send_signal(signal.SIGTERM)
    assert all(list(answer) == expected for answer in answers)
    assert joined.wait(30) == 0
    until(lambda: both.routers_see(decode_workers=1))


def test_serving_resumes_after_nats_restarts(both, expected):
    both.nats.kill()
    both.nats.wait()
    assert not both.serves(expected[:20])
    both.nats = start_nats(both.first)
    until(lambda: both.serves(expected[:20]))
    until(lambda: both.dispatcher_sees(num_routers=2))


def test_everything_registers_again_with_an_etcd_that_lost_its_data(both, expected):
    assert set(both.restarts()) == {0}  # nothing so far has needed one
    both.etcd.kill()
    both.etcd.wait()
    both.etcd = start_etcd(both.first, "other-etcd-data")
    until(lambda: all(both.restarts()))
    until(lambda: both.serves(expected[:20]))


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_requests_can_go_over_tcp_instead(tmp_path, tiny_model, expected):
    with deployed(tmp_path, tiny_model, "tcp") as deployment:
        assert deployment.serves(expected[:40])
