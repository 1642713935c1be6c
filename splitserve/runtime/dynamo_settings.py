"""Dynamo's settings, which it takes from the environment and which default to the open network."""

import ipaddress
import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from splitserve.config.deployment import Network
from splitserve.errors import BadInput, RunFailed
from splitserve.runtime.event_broker import BROKER_VARIABLE, broker_url

# Dynamo's own names. They stay in the environment, and are never written to a file.
CREDENTIALS = (
    "ETCD_AUTH_USERNAME",
    "ETCD_AUTH_PASSWORD",
    "NATS_AUTH_USERNAME",
    "NATS_AUTH_PASSWORD",
    "NATS_AUTH_TOKEN",
)

_LOOPBACK = "127.0.0.1"
_EXAMPLES = {"etcd": "http://10.0.0.1:2379", "nats": "nats://10.0.0.1:4222"}
_SCHEMES = {"etcd": ("http", "https"), "nats": ("nats", "tls")}
_CONNECT_S = 3


def dynamo_environment(network: Network, discovery_dir: Path) -> dict[str, str]:
    """One machine: discovery in files, and everything on loopback. Several: etcd and NATS."""
    settings = plane_environment(network)
    address, interface = own_address(network)
    settings |= {
        "DYN_TCP_RPC_HOST": address,
        "DYN_TCP_RESPONSE_STREAM_HOST": interface,
        "DYN_EVENT_PLANE_HOST": address,
        "DYN_SYSTEM_HOST": _LOOPBACK,
        "DYN_SELF_HOST_METADATA": "0",
        "UCX_NET_DEVICES": _kv_devices(interface) if network.advertise else interface,
    }
    if not network.nats:
        settings[BROKER_VARIABLE] = broker_url(network, discovery_dir)
    if network.etcd:
        return settings | {"DYN_DISCOVERY_BACKEND": "etcd", "ETCD_ENDPOINTS": network.etcd}
    return settings | {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(discovery_dir)}


def plane_environment(network: Network) -> dict[str, str]:
    """What carries requests and events. It is the same on every machine."""
    settings = {
        "DYN_REQUEST_PLANE": network.request_plane,
        "DYN_EVENT_PLANE": "nats" if network.nats else "zmq",
        "DYN_TCP_WORKER_POOL_SIZE": "1000000",  # it caps streams silently; admission is ours
    }
    if network.nats:
        _addresses("nats", network.nats)
        settings["NATS_SERVER"] = network.nats
    elif network.request_plane == "nats":
        raise BadInput(f"--request-plane nats needs its server, as in --nats {_EXAMPLES['nats']}")
    return settings


def check_services(network: Network) -> None:
    """Fail now if etcd or NATS is out of reach. Dynamo would retry for minutes in silence."""
    for service, urls in (("etcd", network.etcd), ("nats", network.nats)):
        if urls:
            errors = [_connection_error(address) for address in _addresses(service, urls)]
            if all(errors):
                raise RunFailed(f"--{service} {urls} cannot be reached: {errors[0]}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def own_address(network: Network) -> tuple[str, str]:
    """The address at which the deployment's other processes reach ours, and its interface."""
    if network.advertise and not network.etcd:
        raise BadInput("--advertise is for several machines, which find one another by --etcd")
    members = _addresses("etcd", network.etcd) if network.etcd else []
    if not network.advertise and not all(is_loopback(host) for host, _ in members):
        raise BadInput(
            f"--etcd {network.etcd} is beyond loopback: give --advertise the IPv4 address at "
            "which the other machines reach this one"
        )
    if not network.advertise:
        return _LOOPBACK, "lo"  # as Linux names it, whichever system writes the deployment
    return network.advertise, _interface_of(network.advertise)


def _addresses(service: str, urls: str) -> list[tuple[str, int]]:
    """The host and port of each URL. etcd may have several, with commas between."""
    if "@" in urls:
        names = " and ".join(f"{service.upper()}_AUTH_{part}" for part in ("USERNAME", "PASSWORD"))
        raise BadInput(f"--{service} would put its password into files: set {names} instead")
    found = []
    for url in urls.split(",") if service == "etcd" else [urls]:
        try:
            parts = urlsplit(url)
            if parts.scheme not in _SCHEMES[service] or not parts.hostname or not parts.port:
                raise ValueError(url)
            parts.hostname.encode("idna")
        except ValueError:
            raise BadInput(f"--{service} {urls}: write it like {_EXAMPLES[service]}") from None
        found.append((parts.hostname, parts.port))
    return found


def _connection_error(address: tuple[str, int]) -> str | None:
    try:
        socket.create_connection(address, _CONNECT_S).close()
    except OSError as error:
        return error.strerror or f"no answer in {_CONNECT_S} s"
    return None


def _interface_of(address: str) -> str:
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and each.address == address for each in addresses):
            return interface
    raise BadInput(f"--advertise {address}: no interface of this machine has that IPv4 address")


def rdma_ports() -> list[str]:
    """This machine's, as UCX names them."""
    ports = sorted(Path("/sys/class/infiniband").glob("*/ports/*"))
    return [f"{port.parent.parent.name}:{port.name}" for port in ports]


def _kv_devices(interface: str) -> str:
    """Between machines: the user's choice, or every RDMA port beside the advertised interface."""
    return os.environ.get("UCX_NET_DEVICES") or ",".join([*rdma_ports(), interface])
