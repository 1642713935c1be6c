"""Which GPUs each worker gets, from the links that `nvidia-smi topo -m` shows."""

import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, cycle, groupby, islice, product

from splitserve.config.layout import Pool, Role
from splitserve.config.spec import Device
from splitserve.errors import BadInput

# The link between two GPUs, by their names in CUDA_VISIBLE_DEVICES.
Links = Mapping[tuple[str, str], str]

_SMI_TIMEOUT_S = 20
_ESCAPE = re.compile(r"\x1b\[[0-9;]*m")
_GPU = re.compile(r"GPU(\d+)")
_NVLINK = re.compile(r"NV([1-9]\d{0,2})")
# One switch, several switches, the host bridge, between host bridges, between sockets.
_PCIE_DISTANCE = {"PIX": 2000, "PXB": 2500, "PHB": 4000, "NODE": 5000, "SYS": 8000}


def nvidia_smi(*arguments: str) -> str | None:
    """What `nvidia-smi` prints, or None if it is missing, fails or hangs."""
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SMI_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout


def visible_gpus() -> list[str]:
    """The GPUs that we may use, as CUDA_VISIBLE_DEVICES names them."""
    return list(gpu_indices())


def gpu_indices() -> dict[str, str]:
    """Each visible GPU's name, with its index in `nvidia-smi`. A MIG slice has no index."""
    listing = nvidia_smi("--query-gpu=index,uuid", "--format=csv,noheader") or ""
    uuids = dict(re.findall(r"^(\d+), *(\S+)", listing, re.MULTILINE))
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return {index: index for index in uuids}
    found = {}
    for name in map(str.strip, chosen.split(",")):
        matches = [
            index
            for index, uuid in uuids.items()
            if name == index or (name.startswith("GPU-") and uuid.startswith(name))
        ]
        if len(matches) == 1:
            found[name] = matches[0]
        elif uuids and name.startswith("MIG-"):
            found[name] = name
        else:
            break  # as CUDA does: nothing after an entry that names no GPU is visible
    return found


def is_of_kind(product: str, device: Device) -> bool:
    """`product` is a GPU's name in `nvidia-smi`, such as NVIDIA H100 80GB HBM3."""
    return bool(re.search(rf"\b{device.replace('-', '[- ]')}\b", product, re.IGNORECASE))


def gpus_of_kind(device: Device) -> list[str]:
    listing = nvidia_smi("--query-gpu=index,name", "--format=csv,noheader") or ""
    products = dict(re.findall(r"^(\d+), *([^,\n]+)", listing, re.MULTILINE))
    indices = gpu_indices()
    return [name for name, index in indices.items() if is_of_kind(products.get(index, ""), device)]


def parse_topology(text: str) -> dict[tuple[str, str], str]:
    """The links in the matrix of `nvidia-smi topo -m`, by GPU index."""
    columns: list[str] = []
    links = {}
    for line in _ESCAPE.sub("", text).splitlines():
        cells = line.split()
        if not cells or not (row := _GPU.fullmatch(cells[0])):
            continue
        if not columns:
            columns = [match[1] for cell in cells if (match := _GPU.fullmatch(cell))]
            continue
        for column, link in zip(columns, cells[1:], strict=False):
            if column != row[1]:
                links[row[1], column] = link
    return links


def read_links() -> Links:
    """The links between this machine's visible GPUs; empty if they cannot be read."""
    by_index = parse_topology(nvidia_smi("topo", "-m") or "")
    indices = gpu_indices()
    return {
        (a, b): by_index[indices[a], indices[b]]
        for a, b in product(indices, repeat=2)
        if (indices[a], indices[b]) in by_index
    }


def distance(link: str | None) -> int:
    """Orders links from best to worst. An unknown one counts as the worst."""
    if nvlink := _NVLINK.fullmatch(link or ""):
        return 1000 // int(nvlink[1])
    return _PCIE_DISTANCE.get(link or "", _PCIE_DISTANCE["SYS"])


def assign_gpus(
    pools: Sequence[Pool], planned: Device, *, may_share: bool = False, most: int | None = None
) -> list[tuple[str, ...]]:
    """Each worker's GPUs on this machine, in the order of the pools.

    A pool that names a kind gets only that. The others get the `planned` kind if there is enough
    of it, and else whatever is there, and share the `most` that were planned if they need more.
    """
    if not visible_gpus():
        raise BadInput(
            f"layout {_joined(pools)} needs GPUs, and nvidia-smi shows none that "
            "CUDA_VISIBLE_DEVICES allows: run `splitserve doctor`, or rehearse with "
            "--backend emulated"
        )
    assigned = []
    for named, alike in groupby(pools, lambda pool: pool.device):
        group, gpus = list(alike), gpus_of_kind(named or planned)
        needed = sum(pool.num_devices for pool in group)
        if not named:
            used = min(needed, most or needed)
            gpus = gpus if len(gpus) >= used else visible_gpus()
            gpus = gpus[:used] if used < needed else gpus
        elif len(gpus) < (1 if may_share else needed):
            raise BadInput(
                f"{_joined(group)} needs {needed} {named}, and this machine shows {len(gpus)}: "
                "check CUDA_VISIBLE_DEVICES, or run each pool on machines of its own kind, with "
                "`serve --only` or `deploy --target kubernetes`"
            )
        assigned += place(group, gpus, read_links())
    return assigned


def place(pools: Sequence[Pool], gpus: Sequence[str], links: Links) -> list[tuple[str, ...]]:
    """Put tensor-parallel groups on the best links, and then prefill near decode.

    Any prefill worker may hand off to any decode worker, so every such pair counts.
    """
    sizes = [pool.devices_per_worker for pool in pools for _ in range(pool.count)]
    if max(sizes) > len(gpus):
        raise BadInput(
            f"a worker of {_joined(pools)} needs {max(sizes)} GPUs of its own, and there are "
            f"{len(gpus)}: one that spans machines needs `splitserve deploy --target kubernetes`"
        )
    if sum(sizes) > len(gpus) or not links:
        return _cut(list(islice(cycle(gpus), sum(sizes))), sizes)
    apart = {(a, b): distance(links.get((a, b))) for a in gpus for b in gpus}
    num_prefill = sum(pool.num_devices for pool in pools if pool.role is Role.PREFILL)

    def cost(order: list[str]) -> tuple[int, int]:
        within = (pair for group in _cut(order, sizes) for pair in combinations(group, 2))
        across = product(order[:num_prefill], order[num_prefill : sum(sizes)])
        return sum(apart[pair] for pair in within), sum(apart[pair] for pair in across)

    starts = (_nearest_first(first, gpus, apart) for first in gpus)
    best = min((_improved(order, cost) for order in starts), key=cost)
    return [tuple(sorted(group, key=gpus.index)) for group in _cut(best, sizes)]


def _joined(pools: Sequence[Pool]) -> str:
    return "+".join(map(str, pools))


def _cut(order: list[str], sizes: list[int]) -> list[tuple[str, ...]]:
    rest = iter(order)
    return [tuple(islice(rest, size)) for size in sizes]


def _nearest_first(
    first: str, gpus: Sequence[str], apart: Mapping[tuple[str, str], int]
) -> list[str]:
    order = [first]
    while rest := [gpu for gpu in gpus if gpu not in order]:
        order.append(min(rest, key=lambda gpu: apart[order[-1], gpu]))
    return order


def _improved(order: list[str], cost: Callable[[list[str]], tuple[int, int]]) -> list[str]:
    """Swap two GPUs at a time for as long as that helps."""
    while True:
        swaps = (
            [*order[:i], order[j], *order[i + 1 : j], order[i], *order[j + 1 :]]
            for i, j in combinations(range(len(order)), 2)
        )
        better = min(swaps, key=cost, default=order)
        if cost(better) >= cost(order):
            return order
        order = better
