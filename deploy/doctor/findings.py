"""What the doctor reports, and a sweep stores."""

from typing import Literal

import msgspec

# With a fault the spec cannot run here. With a warning it runs, but may be measured unfairly.
State = Literal["ok", "warning", "fault"]


class Check(msgspec.Struct, frozen=True):
    name: str
    state: State
    detail: str
    remedy: str | None = None


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    index: str
    name: str
    driver: str
    memory_mib: int | None
    memory_used_mib: int | None
    ecc: str | None = None  # Enabled or Disabled


class LinkRate(msgspec.Struct, frozen=True, kw_only=True):
    """A NIXL read between two processes, beside a plain copy of the same bytes."""

    basis: Literal["measured"] = "measured"
    memory: Literal["host", "gpu"]
    is_virtual: bool = False  # from CUDA's virtual memory calls, which is shared in another way
    num_bytes: int
    nixl_gb_per_s: float
    copy_gb_per_s: float
    over_tcp: bool


class Findings(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    ok: bool  # no check found a fault
    checks: tuple[Check, ...]
    gpus: tuple[Gpu, ...] = ()
    link: LinkRate | None = None  # None if it could not be timed
    warnings: tuple[str, ...] = ()  # each warning and fault, with its remedy
