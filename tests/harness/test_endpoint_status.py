"""`status --url` where it is no deployment of ours, or several share an etcd."""

import http.server
import threading

import pytest

from harness.cli.main import main
from harness.endpoint_status import _Instance, samples_in, workers_in
from splitserve.runtime.ports import reserve_port


def test_only_the_workers_behind_this_endpoints_routers_are_listed():
    instances = [
        _Instance("ours-front", "router", "generate", 10),
        _Instance("ours-pool", "backend", "generate", 1),
        _Instance("theirs-pool", "prefill", "generate", 2),
    ]
    [worker] = workers_in(samples_in('splitserve_requests{router="a"} 0\n'), instances)
    assert (worker.role, worker.instance_id) == ("aggregated", 1)
    assert workers_in(samples_in(""), instances) == ()


def test_another_server_is_bad_input(capsys):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        code = main(["status", "--url", f"127.0.0.1:{server.server_port}"])
        server.shutdown()
    assert code == 2 and "not a splitserve endpoint" in capsys.readouterr().err


@pytest.mark.parametrize(("url", "code"), [("127.0.0.1:{}", 1), ("", 2), ("ftp://127.0.0.1:{}", 2)])
def test_a_closed_port_fails_and_a_wrong_url_is_refused(url, code):
    with reserve_port() as closed:
        assert main(["status", "--url", url.format(closed.getsockname()[1])]) == code
