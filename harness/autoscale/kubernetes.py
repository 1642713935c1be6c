"""`python -m harness.autoscale.kubernetes`: the autoscaler's pod.

It reads the endpoint's /metrics, and sets each pool's replicas through the scale subresource of the
adapter that Dynamo's operator makes for it.
"""

import argparse
import http.client
import logging
import os
import signal
import ssl
import threading
from collections.abc import Hashable, Sequence
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import msgspec

from deploy.targets.autoscaler import ADAPTERS, API_VERSION
from harness.autoscale.capacity import Capacity
from harness.autoscale.controller import follow, reading_of
from harness.autoscale.policy import Reading
from harness.autoscale.sample import mix_of
from harness.autoscale.settings import Autoscaling, Counts
from harness.endpoint_status import ask_routers
from splitserve.errors import RunFailed
from splitserve.files import read_json

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_S = 10


class _Replicas(msgspec.Struct):
    replicas: int = 0  # which the API server leaves out


class _Scale(msgspec.Struct):
    spec: _Replicas


class KubernetesFleet:
    """`adapters` are named in the order of the pools. `account` is the service account's folder."""

    def __init__(self, endpoint: str, adapters: Sequence[str], account: Path) -> None:
        self._endpoint, self._adapters, self._account = endpoint, adapters, account
        self._asked = Counts(0, 0)
        host, port = (os.environ[f"KUBERNETES_SERVICE_{part}"] for part in ("HOST", "PORT"))
        server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        namespace = (account / "namespace").read_text().strip()
        self._collection = f"{server}/apis/{API_VERSION}/namespaces/{namespace}/{ADAPTERS}"
        trusted = ssl.create_default_context(cafile=account / "ca.crt")
        self._opener = build_opener(ProxyHandler({}), HTTPSHandler(context=trusted))

    def read(self) -> tuple[Reading, Hashable]:
        *prefill, generating = map(self._call, self._adapters)
        self._asked = Counts(sum(prefill), generating)
        router, names = ask_routers(self._endpoint)
        return reading_of(router, self._asked), names

    def scale(self, counts: Counts) -> None:
        """The pool that shrinks goes first, so that the two never ask for more than the limit."""
        pools = zip(self._adapters[::-1], counts[::-1], self._asked[::-1], strict=False)
        for adapter, count, before in sorted(pools, key=lambda pool: pool[1] - pool[2]):
            if count != before:
                self._call(adapter, _Scale(_Replicas(count)))

    def _call(self, adapter: str, patch: _Scale | None = None) -> int:
        headers = {"Content-Type": "application/merge-patch+json"}
        url, body = (
            f"{self._collection}/{adapter}/scale",
            msgspec.json.encode(patch) if patch else None,
        )
        request = Request(url, body, headers, method="PATCH" if patch else "GET")
        try:
            token = (self._account / "token").read_text().strip()  # the kubelet renews it
            request.add_unredirected_header("Authorization", f"Bearer {token}")
            with self._opener.open(request, timeout=_TIMEOUT_S) as answer:
                return msgspec.json.decode(answer.read(), type=_Scale).spec.replicas
        except (OSError, http.client.HTTPException, msgspec.MsgspecError) as error:
            raise RunFailed(f"cannot {'set' if patch else 'read'} {adapter}: {error}") from error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=Path)
    parser.add_argument("endpoint")
    parser.add_argument("adapters", nargs="+")
    parser.add_argument("--account", type=Path, default=_ACCOUNT)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    capacity = Capacity(read_json(args.settings, Autoscaling))
    capacity.qps(capacity.settings.fewest, mix_of(capacity.workload))  # compiles the simulator
    logging.info("following the traffic at %s", args.endpoint)
    follow(
        capacity, KubernetesFleet(args.endpoint, args.adapters, args.account), logging.info, stop
    )


if __name__ == "__main__":
    main()
