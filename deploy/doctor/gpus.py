"""Checks of the driver, the GPUs and the links between them, all from `nvidia-smi`."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from deploy.doctor.findings import Check, Gpu
from deploy.topology import (
    distance,
    gpu_indices,
    is_of_kind,
    nvidia_smi,
    parse_topology,
    read_links,
)
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Device, Spec

_OLDEST_DRIVER = 580  # CUDA 13, which NVIDIA's images are built on
_IDLE_MEMORY_MIB = 2048
_QUERY = "--query-gpu=index,name,driver_version,memory.total,memory.used,ecc.mode.current"


def read_gpus() -> tuple[Gpu, ...]:
    """The GPUs that CUDA_VISIBLE_DEVICES allows."""
    listing = nvidia_smi(_QUERY, "--format=csv,noheader,nounits") or ""
    visible = set(gpu_indices().values()) if listing else set()
    rows = ([cell.strip() for cell in line.split(",")] for line in listing.splitlines())
    return tuple(
        Gpu(
            index=row[0],
            name=row[1],
            driver=row[2],
            memory_mib=_number(row[3]),
            memory_used_mib=_number(row[4]),
            ecc=next((cell for cell in row[5:] if cell in ("Enabled", "Disabled")), None),
        )
        for row in rows
        if len(row) >= 5 and row[0] in visible
    )


def check_gpus(spec: Spec, gpus: tuple[Gpu, ...], needed: bool) -> Iterator[Check]:
    if not gpus and needed:
        yield Check(
            "gpus",
            "fault",
            "nvidia-smi is missing, fails, or shows no GPU that CUDA_VISIBLE_DEVICES allows",
            f"Install NVIDIA's driver ({_OLDEST_DRIVER} or later); in Docker pass `--gpus all`. "
            "To rehearse without GPUs, pass --backend emulated.",
        )
    elif not gpus:
        yield Check("gpus", "ok", "none found, and none needed")
    elif not needed:
        yield Check(
            "gpus", "ok", f"{_inventory(gpus)}; name their kind with --device to check them"
        )
    else:
        yield _check_driver(gpus[0].driver)
        yield _check_inventory(spec, gpus)
        yield _check_memory(gpus)
        if len(gpus) > 1:
            yield _check_topology({gpu.index for gpu in gpus})


def _check_driver(version: str) -> Check:
    if (_number(version.partition(".")[0]) or 0) >= _OLDEST_DRIVER:
        return Check("driver", "ok", version)
    remedy = f"Install driver {_OLDEST_DRIVER} or later."
    return Check("driver", "fault", f"{version} is too old for CUDA 13", remedy)


def _check_inventory(spec: Spec, gpus: tuple[Gpu, ...]) -> Check:
    found = _inventory(gpus)
    layouts = list(map(parse_layout, spec.layouts))
    wanted = max((layout.num_devices for layout in layouts), default=spec.devices or 1)
    if wanted > len(gpus) and not spec.oversubscribe and not spec.etcd:
        return Check(
            "gpus",
            "fault",
            f"the spec needs {wanted}, and there are {found}",
            "Check CUDA_VISIBLE_DEVICES, or lower --devices and the layout.",
        )
    present = Counter(
        kind for kind in get_args(Device) for gpu in gpus if is_of_kind(gpu.name, kind)
    )
    named = [layout for layout in layouts if any(pool.device for pool in layout.pools)]
    for layout in named:
        needed = Counter(
            pool.device or spec.device for pool in layout.pools for _ in range(pool.num_devices)
        )
        # Workers may share GPUs, and with etcd other machines run a part.
        lacking = set(needed) - set(present) if spec.oversubscribe else set(needed - present)
        if lacking and not (spec.etcd and set(needed) & set(present)):
            return Check(
                "gpus",
                "fault",
                f"{layout} needs more {' and '.join(sorted(lacking))}, and there are {found}",
                "Check CUDA_VISIBLE_DEVICES, or run each pool on machines of its own kind.",
            )
    if not named and present[spec.device] < min(wanted, len(gpus)):
        return Check(
            "gpus",
            "warning",
            f"settings are planned for {spec.device}, and there are {found}",
            "Correct --device, or hide the other GPUs with CUDA_VISIBLE_DEVICES.",
        )
    return Check("gpus", "ok", found)


def _check_memory(gpus: tuple[Gpu, ...]) -> Check:
    busy = [gpu for gpu in gpus if (gpu.memory_used_mib or 0) > _IDLE_MEMORY_MIB]
    if not busy:
        modes = " and ".join(sorted({gpu.ecc.lower() for gpu in gpus if gpu.ecc}))
        return Check("gpu memory", "ok", f"free; ECC is {modes}" if modes else "free")
    return Check(
        "gpu memory",
        "warning",
        ", ".join(f"GPU {gpu.index} has {gpu.memory_used_mib:,} MiB in use" for gpu in busy),
        "Stop the processes that `nvidia-smi` lists: workers size their KV by what is free.",
    )


def _check_topology(indices: set[str]) -> Check:
    links = Counter(read_links().values())
    if not links:
        remedy = "Workers get GPUs in index order; set CUDA_VISIBLE_DEVICES to choose another."
        return Check("topology", "warning", "`nvidia-smi topo -m` gave no matrix", remedy)
    detail = "pairs by link: " + ", ".join(
        f"{links[link] // 2} {link}" for link in sorted(links, key=distance)
    )
    peer_reads = parse_topology(nvidia_smi("topo", "-p2p", "r") or "")
    cut_off = {
        frozenset(pair) for pair, ok in peer_reads.items() if ok != "OK" and indices >= set(pair)
    }
    if cut_off:
        return Check(
            "topology",
            "warning",
            f"{detail}; {len(cut_off)} cannot read each other's memory (`nvidia-smi topo -p2p r`)",
            "Their KV goes through host memory. Turn off PCIe ACS in the BIOS, and boot with "
            "`iommu=pt` or the IOMMU off.",
        )
    return Check("topology", "ok", detail)


def _inventory(gpus: tuple[Gpu, ...]) -> str:
    counts = Counter(gpu.name for gpu in gpus)
    return " and ".join(f"{count} x {name}" for name, count in counts.items())


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None  # nvidia-smi prints [N/A] for what it lacks
