"""The check of a machine that is to join others: its own address, etcd and NATS."""

from pathlib import Path

from deploy.doctor.findings import Check
from splitserve.config.deployment import Network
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
