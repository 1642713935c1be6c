"""The names under which whole KV blocks are shared. Workers and routers compute the same. Pure."""

from array import array
from bisect import bisect_left
from collections.abc import Container
from hashlib import blake2b

# It stands for a block's tokens, all those before them, and the salt. It is cryptographic and
# this long because a collision would hand one client the KV of another's prompt.
BlockHash = bytes
HASH_BYTES = 16


def block_hashes(
    token_ids: list[int] | bytes, block_size: int, salt: str | None = None
) -> list[BlockHash]:
    """One for each whole block. Tokens in `bytes` are packed as 32-bit integers."""
    root = blake2b((salt or "").encode(errors="surrogatepass"), person=b"salt").digest()
    return hashes_after(root[:HASH_BYTES], token_ids, block_size)


def hashes_after(
    parent: BlockHash, token_ids: list[int] | bytes, block_size: int
) -> list[BlockHash]:
    """Of the whole blocks that follow the block named `parent`."""
    packed = token_ids if isinstance(token_ids, bytes) else array("i", token_ids).tobytes()
    num_bytes, hashes = 4 * block_size, []
    for end in range(num_bytes, len(packed) + 1, num_bytes):
        parent = blake2b(parent + packed[end - num_bytes : end]).digest()[:HASH_BYTES]
        hashes.append(parent)
    return hashes


def count_known(hashes: list[BlockHash], known: Container[BlockHash]) -> int:
    """How many of a sequence's first blocks a cache has. With a block, it has all before it."""
    return bisect_left(hashes, True, key=lambda each: each not in known)


def split_hashes(joined: bytes) -> list[BlockHash]:
    return [joined[start : start + HASH_BYTES] for start in range(0, len(joined), HASH_BYTES)]
