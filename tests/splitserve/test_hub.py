"""The hub's real client, against a hub of our own that fails in each way."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from harness.resolve import localize
from splitserve.errors import BadInput, RunFailed
from splitserve.hub import locate
from tests.deploy.deployments import deployment_of

COMMIT, NEWER = "a" * 40, "b" * 40  # like a mirror, it describes a commit that it does not hold


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        files, is_api = self.server.files, self.path.startswith("/api/")
        status, code = self.server.refusal(is_api)
        if "/tree/" in self.path:
            status = status if COMMIT in self.path else 404
            listed = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": COMMIT} for n in files
            ]
            body = json.dumps(listed).encode()
        elif is_api:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/model", "sha": NEWER, "siblings": siblings}).encode()
        else:
            body = files[self.path.rpartition("/")[2]]
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


def point_at(monkeypatch, port):
    url = f"http://127.0.0.1:{port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)  # retries
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.refusal = [], lambda is_api: (200, "")
        server.files = {"config.json": b"{}", "model.safetensors": b"forty gigabytes"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(monkeypatch, server.server_port)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("api", "files", "kind", "message"),
    [
        ((404, "RepoNotFound"), None, BadInput, "unknown model"),
        ((200, ""), (404, "EntryNotFound"), BadInput, "no config.json"),
        ((200, ""), (401, "GatedRepo"), BadInput, "is gated"),
        ((200, ""), (403, ""), BadInput, "refused access"),
        ((503, ""), None, RunFailed, "the hub is down"),
        ((200, ""), (500, ""), RunFailed, "the hub is down"),
    ],
)
def test_each_failure_of_the_hub_is_called_what_it_is(hub, api, files, kind, message):
    hub.refusal = lambda is_api: api if is_api else files or api
    with pytest.raises(kind, match=message):
        locate("owner/model", with_weights=False)


def test_a_hub_out_of_reach_is_no_unknown_model(hub, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(monkeypatch, closed.getsockname()[1])
        with pytest.raises(RunFailed, match="out of reach"):
            locate("owner/model", with_weights=False)


def test_an_outage_after_the_config_is_not_taken_for_a_whole_download(hub):
    folder = locate("owner/model", with_weights=False)
    hub.refusal = lambda is_api: (503, "")
    assert locate("owner/model", with_weights=False) == folder
    with pytest.raises(RunFailed, match="the hub is down"):
        locate("owner/model", with_weights=True)
    hub.refusal = lambda is_api: (200, "")
    assert (locate("owner/model", with_weights=True) / "model.safetensors").is_file()


@pytest.mark.parametrize(
    ("tokenizer", "message"), [(None, r"has no tokenizer\.json"), (b"{", "cannot be read")]
)
def test_the_tokenizer_is_checked_before_the_weights_are_fetched(hub, tokenizer, message):
    hub.files |= {"tokenizer.json": tokenizer} if tokenizer else {}
    with pytest.raises(BadInput, match=message):
        localize(deployment_of("8A", checkpoint="owner/model", weights="bf16"))
    assert any("config.json" in path for path in hub.paths)
    assert not any("safetensors" in path for path in hub.paths)
