"""The names under which whole KV blocks are shared. Workers and routers compute the same. Pure."""

from array import array
from bisect import bisect_left
from collections.abc import Container, Sequence
from hashlib import blake2b

import numpy as np

# It stands for a block's tokens, all those before them, and the salt. It is cryptographic and
# this long because a collision would hand one client the KV of another's prompt.
BlockHash = bytes
HASH_BYTES = 16


def block_hashes(
    token_ids: Sequence[int] | bytes, block_size: int, salt: str | None = None
) -> list[BlockHash]:
    """One for each whole block. Tokens in `bytes` are packed as 32-bit integers."""
    root = blake2b((salt or "").encode(errors="surrogatepass"), person=b"salt").digest()
    return hashes_after(root[:HASH_BYTES], token_ids, block_size)


def hashes_after(
    parent: BlockHash, token_ids: Sequence[int] | bytes, block_size: int
) -> list[BlockHash]:
    """Of the whole blocks that follow the block named `parent`."""
    packed = token_ids if isinstance(token_ids, bytes) else array("i", token_ids).tobytes()
    blocks = whole_pieces(packed, 4 * block_size)
    return [parent := blake2b(parent + block).digest()[:HASH_BYTES] for block in blocks]


def count_known(hashes: list[BlockHash], known: Container[BlockHash]) -> int:
    """How many of a sequence's first blocks a cache has. With a block, it has all before it."""
    return bisect_left(hashes, True, key=lambda each: each not in known)


def split_hashes(joined: bytes) -> list[BlockHash]:
    return whole_pieces(joined, HASH_BYTES)


def whole_pieces(joined: bytes, num_bytes: int) -> list[bytes]:
    """Four times as fast as slicing."""
    pieces: list[bytes] = np.frombuffer(joined, f"V{num_bytes}", len(joined) // num_bytes).tolist()
    return pieces
