"""Checks of the machine that a spec is to run on, each fault with its remedy."""

import os

from deploy.backends import backend_of
from deploy.doctor.findings import Findings
from deploy.doctor.gpus import check_gpus, read_gpus
from deploy.doctor.link import check_link
from deploy.doctor.network import check_network, check_ports
from deploy.doctor.sharing import check_sharing
from deploy.doctor.software import (
    check_compiler,
    check_cores,
    check_descriptors,
    check_packages,
    check_worker_python,
)
from splitserve.config.spec import Spec

__all__ = ["Findings", "examine"]


def examine(spec: Spec, *, has_virtual_kv: bool = False) -> Findings:
    """`has_virtual_kv` says that the workers keep their KV in CUDA's virtual memory."""
    backend = backend_of(spec)
    needs_gpus = backend.device_kind(spec.device) == "gpu"
    gpus = read_gpus()
    checks = [check_packages(), check_descriptors(), *check_gpus(spec, gpus, needs_gpus)]
    if backend.device_kind(spec.device) == "cpu":
        checks.append(check_cores(spec))
    if needs_gpus and not backend.image:
        checks.append(check_compiler())
    python = None
    if backend.image:
        checks.append(check_worker_python(backend, spec.worker_python))
        if spec.worker_python and checks[-1].state != "fault":
            python = os.path.expanduser(spec.worker_python)
    if spec.etcd or spec.nats or spec.advertise:
        checks.append(check_network(spec))
    if backend.image:
        checks.append(check_ports(backend, spec))
    if has_virtual_kv:
        checks.append(check_sharing())
    on_gpus = needs_gpus and bool(gpus)
    link_check, link = check_link(on_gpus=on_gpus, python=python, is_virtual=has_virtual_kv)
    checks.append(link_check)
    return Findings(
        ok=all(check.state != "fault" for check in checks),
        checks=tuple(checks),
        gpus=gpus,
        link=link,
        warnings=tuple(
            f"{check.name}: {check.detail}. {check.remedy}"
            for check in checks
            if check.state != "ok"
        ),
    )
