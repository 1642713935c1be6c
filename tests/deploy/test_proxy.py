"""The proxy that released launch files start, in front of a server whose streams the test paces."""

import http.client
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from splitserve.errors import BadInput
from splitserve.runtime.api_key import KEY_FILE_VARIABLE, KEY_VARIABLE, api_key

KEY = "a key with 'quotes'"
RIGHT = {"Authorization": f"Bearer {KEY}"}


class Upstream(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.put((self.path, self.headers, body))
        self.send_response(429 if body == b"refuse" else 200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"6\r\nfirst\n\r\n")
        if body == b"wait for the client to leave":
            self.server.requests.put(self.rfile.read(1))
        elif body == b"pause" and self.server.go_on.wait(30):
            self.wfile.write(b"5\r\nlast\n\r\n")
        if body != b"die":
            self.wfile.write(b"0\r\n\r\n")


@pytest.fixture(scope="module")
def proxied():
    with ThreadingHTTPServer(("127.0.0.1", 0), Upstream) as server, socket.socket() as free:
        server.requests, server.go_on = queue.Queue(), threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(KEY_VARIABLE, KEY)
            command = [sys.executable, "-P", "-m", "deploy.proxy", "127.0.0.1"]
            command += [str(port), str(server.server_port)]
            process = subprocess.Popen(command, env=os.environ)
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield SimpleNamespace(port=port, requests=server.requests, go_on=server.go_on)
        finally:
            process.kill()
            process.wait()
            server.shutdown()


def post(proxied, body, headers, path="/v1/completions"):
    connection = http.client.HTTPConnection("127.0.0.1", proxied.port, timeout=30)
    connection.request("POST", path, body, headers | {"Connection": "close"})
    return connection.getresponse()


@pytest.mark.parametrize("path", ["/v1/completions", "/", "/metrics", "/busy_threshold"])
@pytest.mark.parametrize(
    "given", [None, "Bearer", "Bearer wrong", f"Bearer {KEY}x", KEY, "Bearer é"]
)
def test_a_wrong_key_is_refused_before_the_frontend_hears_of_it(proxied, given, path):
    response = post(proxied, b"{}", {"Authorization": given} if given else {}, path)
    assert response.status == 401
    assert json.load(response)["error"]["code"] == "invalid_api_key"
    assert proxied.requests.empty()


def test_the_right_key_streams_each_chunk_as_it_comes(proxied):
    response = post(proxied, b"pause", RIGHT, "/v1/completions?a=%20b")
    assert response.readline() == b"first\n"
    proxied.go_on.set()
    assert response.read() == b"last\n"
    path, headers, _ = proxied.requests.get_nowait()
    assert path == "/v1/completions?a=%20b"
    assert "Authorization" not in headers


def test_large_bodies_and_refusals_pass_unchanged(proxied):
    body = bytes(range(256)) * 20_000
    assert post(proxied, body, RIGHT).status == 200
    assert proxied.requests.get_nowait()[2] == body
    assert post(proxied, b"refuse", RIGHT).status == 429
    proxied.requests.get_nowait()


def test_a_client_that_leaves_cancels_its_request(proxied):
    response = post(proxied, b"wait for the client to leave", RIGHT)
    response.readline()
    response.close()
    proxied.requests.get_nowait()
    assert proxied.requests.get(timeout=30) == b""


def test_a_stream_that_is_cut_upstream_does_not_look_complete(proxied):
    with pytest.raises(http.client.IncompleteRead):
        post(proxied, b"die", RIGHT).read()
    proxied.requests.get_nowait()


@pytest.mark.parametrize("key", ["", "  ", "clé"])
def test_there_is_no_endpoint_without_a_usable_key(monkeypatch, key):
    monkeypatch.setenv(KEY_VARIABLE, key)
    with pytest.raises(BadInput, match=KEY_VARIABLE):
        api_key()


def test_the_key_can_come_from_a_file(monkeypatch, tmp_path):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.setenv(KEY_FILE_VARIABLE, str(tmp_path / "key"))
    with pytest.raises(BadInput, match="cannot read"):
        api_key()
    (tmp_path / "key").write_text(f"{KEY}\n")
    assert api_key() == KEY
