"""How devices are divided among workers: `3P+5D`, `8A`, `2P+3Dtp2`, `2P+6A`, `2P@h100+3D@h200`."""

import re
from enum import StrEnum
from typing import get_args

import msgspec

from splitserve.config.spec import Device
from splitserve.config.worker_shape import WorkerShape, suffix_of
from splitserve.errors import BadInput

MAX_WORKERS = 1024
_POOL = re.compile(r"\+?(\d{1,4})([pda])(?:(tp|tep|dep)(\d{1,2}))?(?:@([\w-]+))?", re.ASCII)
_GPUS: dict[str, Device] = {name: name for name in get_args(Device) if name != "cpu"}


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    AGGREGATED = "aggregated"

    @property
    def letter(self) -> str:
        return self.value[0].upper()

    @property
    def component(self) -> str:
        """Dynamo's name for the workers of this role."""
        return "prefill" if self is Role.PREFILL else "backend"


class Pool(msgspec.Struct, frozen=True):
    """`count` workers of one role and shape, which is stored as flat keys."""

    role: Role
    count: int
    tp: int = 1
    ep: int = 1
    attention_dp: int = 1
    device: Device | None = None  # named only where there are several kinds

    @classmethod
    def of(cls, role: Role, count: int, shape: WorkerShape) -> "Pool":
        return cls(role, count, shape.tp, shape.ep, shape.attention_dp)

    def __str__(self) -> str:
        kind = f"@{self.device}" if self.device else ""
        return f"{self.count}{self.role.letter}{self.suffix}{kind}"

    def shape(self, device: Device) -> WorkerShape:
        """`device` is the kind of a pool that names none."""
        return WorkerShape(self.device or device, self.tp, self.ep, self.attention_dp)

    @property
    def suffix(self) -> str:
        return suffix_of(self.tp, self.ep, self.attention_dp)

    @property
    def devices_per_worker(self) -> int:
        return self.tp * self.attention_dp

    @property
    def num_devices(self) -> int:
        return self.count * self.devices_per_worker


class Layout(msgspec.Struct, frozen=True):
    """A pool that generates (decode or aggregated), and perhaps one that only prefills."""

    prefill: Pool | None
    decode: Pool

    def __str__(self) -> str:
        """An autoscaled deployment's prefill pool may be empty."""
        return "+".join(str(pool) for pool in self.pools if pool.count or pool is self.decode)

    @property
    def pools(self) -> tuple[Pool, ...]:
        return (self.prefill, self.decode) if self.prefill else (self.decode,)

    @property
    def num_devices(self) -> int:
        return sum(pool.num_devices for pool in self.pools)

    @property
    def is_hybrid(self) -> bool:
        return self.prefill is not None and self.decode.role is Role.AGGREGATED


def _pool(role: Role, count: int, kind: str | None, size: int, gpu: str | None) -> Pool:
    if gpu and gpu not in _GPUS:
        raise BadInput(f"a layout has the unknown GPU @{gpu[:40]}: choose {', '.join(_GPUS)}")
    device = _GPUS[gpu] if gpu else None
    if kind == "dep":
        return Pool(role, count, ep=size, attention_dp=size, device=device)
    return Pool(role, count, tp=size, ep=size if kind == "tep" else 1, device=device)


def parse_layout(text: str) -> Layout:
    compact = "".join(text.split()).lower()
    matches = list(_POOL.finditer(compact))
    if not matches or compact[0] == "+" or "".join(m[0] for m in matches) != compact:
        raise BadInput(f"cannot read layout {text!r}: write it like 8A, 3P+5D, 2P+3Dtp2 or 1Adep8")
    roles = {role.letter.lower(): role for role in Role}
    pools = [_pool(roles[m[2]], int(m[1]), m[3], int(m[4] or 1), m[5]) for m in matches]
    if any(pool.num_devices < 1 for pool in pools):
        raise BadInput(f"layout {text!r} has a zero in it: leave out a pool that has no workers")
    if sum(pool.count for pool in pools) > MAX_WORKERS:
        raise BadInput(f"layout {text!r} has more than the limit of {MAX_WORKERS} workers")
    prefill = [pool for pool in pools if pool.role is Role.PREFILL]
    decode = [pool for pool in pools if pool.role is not Role.PREFILL]
    if len(decode) != 1 or len(prefill) > 1:
        raise BadInput(f"layout {text!r} needs one D or A pool, and at most one P pool")
    if not prefill and decode[0].role is Role.DECODE:
        raise BadInput(f"layout {text!r} has no prefill workers: add a P pool, or write A for D")
    return Layout(prefill[0] if prefill else None, decode[0])
