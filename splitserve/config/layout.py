"""How devices are divided among workers: `3P+5D`, `8A`, `2P+3Dtp2`, `2P+6A`."""

import re
from enum import StrEnum

import msgspec

from splitserve.errors import BadInput

MAX_WORKERS = 1024
_POOL = re.compile(r"\+?(\d{1,4})([pda])(?:tp(\d{1,2}))?", re.ASCII)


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
    """`count` workers of one role, with `tp` devices each."""

    role: Role
    count: int
    tp: int = 1

    def __str__(self) -> str:
        return f"{self.count}{self.role.letter}" + (f"tp{self.tp}" if self.tp > 1 else "")

    @property
    def num_devices(self) -> int:
        return self.count * self.tp


class Layout(msgspec.Struct, frozen=True):
    """A pool that generates (decode or aggregated), and perhaps one that only prefills."""

    prefill: Pool | None
    decode: Pool

    def __str__(self) -> str:
        return "+".join(map(str, self.pools))

    @property
    def pools(self) -> tuple[Pool, ...]:
        return (self.prefill, self.decode) if self.prefill else (self.decode,)

    @property
    def num_devices(self) -> int:
        return sum(pool.num_devices for pool in self.pools)

    @property
    def is_hybrid(self) -> bool:
        return self.prefill is not None and self.decode.role is Role.AGGREGATED


def parse_layout(text: str) -> Layout:
    compact = "".join(text.split()).lower()
    matches = list(_POOL.finditer(compact))
    if not matches or compact[0] == "+" or "".join(m[0] for m in matches) != compact:
        raise BadInput(f"cannot read layout {text!r}: write it like 8A, 3P+5D or 2P+3Dtp2")
    roles = {role.letter.lower(): role for role in Role}
    pools = [Pool(roles[m[2]], int(m[1]), int(m[3] or 1)) for m in matches]
    if any(pool.count < 1 or pool.tp < 1 for pool in pools):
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
