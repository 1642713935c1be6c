"""Dynamo's settings, which it takes from the environment and which default to the open network."""

import socket
from pathlib import Path

import psutil

from splitserve.deployment import Network
from splitserve.errors import BadInput

_LOOPBACK = "127.0.0.1"


def dynamo_environment(network: Network, discovery_dir: Path) -> dict[str, str]:
    """One machine: discovery in files, and everything on loopback. Several: etcd and NATS."""
    address = network.advertise or _LOOPBACK
    interface = _interface_of(address)
    settings = {
        "DYN_REQUEST_PLANE": network.request_plane,
        "DYN_TCP_RPC_HOST": address,
        "DYN_TCP_RESPONSE_STREAM_HOST": interface,
        "DYN_EVENT_PLANE_HOST": address,
        "DYN_SYSTEM_HOST": _LOOPBACK,
        "DYN_SELF_HOST_METADATA": "0",
        "DYN_TCP_WORKER_POOL_SIZE": "1000000",  # it caps streams silently; admission is ours
        "UCX_NET_DEVICES": interface,
    }
    if network.etcd:
        settings |= {"DYN_DISCOVERY_BACKEND": "etcd", "ETCD_ENDPOINTS": network.etcd}
    else:
        settings |= {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(discovery_dir)}
    if network.nats:
        settings |= {"NATS_SERVER": network.nats, "DYN_EVENT_PLANE": "nats"}
    return settings


def _interface_of(address: str) -> str:
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and each.address == address for each in addresses):
            return interface
    raise BadInput(f"--advertise {address}: no interface of this machine has that IPv4 address")
