"""Carries Dynamo's events, such as those of KV caches, on a machine that has no NATS.

Without a broker each publisher would listen on every interface. This one listens on two Unix
sockets of the abstract namespace, in a thread of whichever process wants the events. Such sockets
have no mode, so it turns other users away itself.
"""

import hashlib
import os
import threading
import time
from pathlib import Path

from splitserve.config.deployment import Network

BROKER_VARIABLE = "DYN_ZMQ_BROKER_URL"
_RETRY_S = 0.5
_MOST_WAITING = 100_000  # messages for one subscriber, as on Dynamo's own sockets


def broker_url(network: Network, discovery_dir: Path) -> str:
    """The same for all the processes that find one another, and for no others."""
    name = f"{network.etcd or discovery_dir}/{network.namespace}".encode(errors="surrogateescape")
    address = f"ipc://@splitserve-{hashlib.sha256(name).hexdigest()[:16]}"
    return f"xsub={address}-in , xpub={address}-out"


def start_event_broker() -> None:
    """Of several processes that call this, one relays, and another takes over when it ends."""
    if url := os.environ.get(BROKER_VARIABLE):
        addresses = dict(part.strip().split("=", 1) for part in url.split(","))
        arguments = (addresses["xsub"], addresses["xpub"])
        threading.Thread(target=_relay, args=arguments, name="event-broker", daemon=True).start()


def _relay(publishers_address: str, subscribers_address: str) -> None:
    import zmq

    context = zmq.Context()
    context.setsockopt(zmq.SNDHWM, _MOST_WAITING)
    while True:
        with context.socket(zmq.XSUB) as publishers, context.socket(zmq.XPUB) as subscribers:
            for each in (publishers, subscribers):  # events hold prompts
                each.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
            try:
                publishers.bind(publishers_address)
                subscribers.bind(subscribers_address)
            except zmq.ZMQError as error:
                if error.errno != zmq.EADDRINUSE:
                    raise
            else:
                zmq.proxy(publishers, subscribers)
        time.sleep(_RETRY_S)
