"""A runner with no model. Its KV is a checksum a block, so a bad transfer still shows."""

import ctypes
import zlib
from array import array
from collections.abc import Sequence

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
                for index, value in self._checksums(chunk.token_ids, start, checksum):
                    pool[blocks[index]] = checksum = value
            if chunk.sampling is not None:
                seed = chunk.sampling.seed if chunk.sampling.temperature else 0
                tokens.append(self._first_token + (checksum + seed) % self._num_tokens)
        return tokens

    def holds(self, token_ids: list[int], start: int, blocks: list[int]) -> bool:
        """Whether the blocks have what computing these tokens from a block's `start` would give."""
        before = self._pool[blocks[(start - 1) // self._block_size]] if start else 0
        expected = self._checksums(token_ids, start, before)
        return all(self._pool[blocks[index]] == checksum for index, checksum in expected)

    def _checksums(self, token_ids: list[int], start: int, checksum: int) -> list[tuple[int, int]]:
        """For each block that the tokens touch, its place in the block table and its checksum."""
        size, words, found = self._block_size, array("I", token_ids), []
        for index in range(start // size, (start + len(words) - 1) // size + 1):
            part = words[max(index * size - start, 0) : (index + 1) * size - start]
            checksum = zlib.crc32(part, checksum)
            found.append((index, checksum))
        return found
