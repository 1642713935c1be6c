"""A runner with no model. Its KV is a checksum a block, so a bad transfer still shows."""

import ctypes
import zlib
from array import array
from collections.abc import Sequence

from splitserve.engine.block_hashes import whole_pieces
from splitserve.engine.runner import Chunk, KvMemory

_FIRST_ORDINARY_TOKEN = 259  # past the byte tokenizer's special tokens and bytes


class EmulatedRunner:
    """A block holds the CRC of the sequence up to the block's last token. No answer ends early."""

    weights_digest = "none"

    def __init__(self, num_blocks: int, block_size: int, vocab_size: int) -> None:
        self._block_size = block_size
        self._first_token = _FIRST_ORDINARY_TOKEN if vocab_size > _FIRST_ORDINARY_TOKEN else 0
        self._num_tokens = vocab_size - self._first_token
        self._pool = (ctypes.c_uint64 * num_blocks)()
        self.kv = KvMemory(ctypes.addressof(self._pool), num_blocks, 8, "crc32")

    def run(self, chunks: Sequence[Chunk]) -> list[int]:
        pool, size, tokens = self._pool, self._block_size, []
        for chunk in chunks:
            start, blocks = chunk.start, chunk.blocks
            checksum = pool[blocks[(start - 1) // size]] if start else 0
            if len(chunk.token_ids) == 1:
                checksum = zlib.crc32(chunk.token_ids[0].to_bytes(4, "little"), checksum)
                pool[blocks[start // size]] = checksum
            else:
                checksums = self._checksums(chunk.token_ids, start, checksum)
                for block, checksum in zip(blocks[start // size :], checksums, strict=False):
                    pool[block] = checksum
            if chunk.sampling is not None:
                seed = chunk.sampling.seed if chunk.sampling.temperature else 0
                tokens.append(self._first_token + (checksum + seed) % self._num_tokens)
        return tokens

    def holds(self, token_ids: Sequence[int], start: int, blocks: list[int]) -> bool:
        """Whether the blocks have what computing these tokens from a block's `start` would give."""
        first = start // self._block_size
        expected = self._checksums(token_ids, start, self._pool[blocks[first - 1]] if first else 0)
        return expected == [self._pool[block] for block in blocks[first : first + len(expected)]]

    def _checksums(self, token_ids: Sequence[int], start: int, checksum: int) -> list[int]:
        """One for each block that the tokens touch."""
        packed, num_bytes = array("i", token_ids).tobytes(), 4 * self._block_size
        head = -4 * start % num_bytes  # what is left of a block that was begun
        whole = whole_pieces(packed[head:], num_bytes)
        parts = filter(None, [packed[:head], *whole, packed[head + len(whole) * num_bytes :]])
        return [checksum := zlib.crc32(part, checksum) for part in parts]
