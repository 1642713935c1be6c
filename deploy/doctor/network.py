"""Checks of the ports that workers open, and of the services that join machines."""

from pathlib import Path

from deploy.backends import Backend
from deploy.doctor.findings import Check
from splitserve.config.deployment import Network
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import RunFailed
from splitserve.runtime.dynamo_settings import check_services, dynamo_environment


def check_network(spec: Spec) -> Check:
    network = Network(
        etcd=spec.etcd, nats=spec.nats, advertise=spec.advertise, request_plane=spec.request_plane
    )
    devices = dynamo_environment(network, Path())["UCX_NET_DEVICES"]
    try:
        check_services(network)
    except RunFailed as error:
        remedy = "Start it on an address that this machine can reach, and open its port."
        return Check("network", "fault", str(error), remedy)
    reached = " and ".join(filter(None, (spec.etcd, spec.nats)))
    return Check("network", "ok", f"reached {reached}; KV from other machines uses {devices}")


def check_ports(backend: Backend, spec: Spec) -> Check:
    layouts = map(parse_layout, spec.layouts or ("1P+1D",))
    reasons = dict.fromkeys(reason for layout in layouts for reason in backend.open_ports(layout))
    if not reasons:
        where = spec.advertise or "loopback"
        return Check("ports", "ok", f"{backend.title}'s side channels are bound to {where}")
    remedy = "They check no key: on a shared network, close all ports but the endpoint's."
    return Check("ports", "warning", "; ".join(reasons), remedy)
