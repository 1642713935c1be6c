"""Writes a deployment's files as `splitserve deploy` does."""

import socket
from typing import get_args

from deploy.targets.options import Cluster, Footprint, TargetOptions
from deploy.targets.write import on_target, target_files, write_files
from splitserve.config.spec import Device

IMAGE = "registry.example.com/splitserve:7"
ENGINES = ("trtllm", "vllm", "sglang")
MEMORY_GB = dict.fromkeys(get_args(Device), 100) | {"l40s": 48}


def written(deployment, target, folder, **cluster):
    footprint = Footprint(checkpoint_gb=40, device_memory_gb=MEMORY_GB)
    options = TargetOptions(image=IMAGE, footprint=footprint, cluster=Cluster(**cluster))
    write_files(folder, target_files(on_target(deployment, target), target, options))
    return folder


def two_free_ports():
    while True:
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            try:
                second.bind(("127.0.0.1", port + 1))
            except (OSError, OverflowError):
                continue
            return port
