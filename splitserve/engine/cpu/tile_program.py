"""The program on a CPU with AMX, for int8 weights or a bf16 checkpoint."""

from splitserve.engine.checkpoint import Checkpoint
from splitserve.engine.cpu.memory import address_of
from splitserve.engine.cpu.program import (
    Buffer,
    Matrix,
    Program,
    all_matrices,
    new_buffer,
    padded_vector,
)
from splitserve.engine.cpu.records import (
    BLOCK_SUMS_BYTES,
    TILE_PANEL_COLUMNS,
    Ending,
    Format,
    Kind,
    tile_scratch_rows,
)
from splitserve.engine.cpu.target import padded
from splitserve.engine.cpu.tile_weights import TileWeights
from splitserve.engine.tensor_files import StoredTensor


class TileProgram(Program):
    """A product takes in the norm before it, and the addition or activation after it."""

    def __init__(self, checkpoint: Checkpoint, pool: Buffer, *, int8: bool) -> None:
        config = checkpoint.config
        q_width = config.num_attention_heads * config.head_size
        depth = padded(max(config.hidden_size, config.intermediate_size, q_width))
        self._terms, self._scales = new_buffer(2 * depth), new_buffer(16)
        self.row_scales = address_of(self._scales)
        self.pass_rows = 144 if int8 else 80
        self._format = Format.INT8 if int8 else Format.BF16
        self._weights = TileWeights(all_matrices(checkpoint), self._format)
        self._attention_rows = tile_scratch_rows(config.head_size)
        self._product_floats = (BLOCK_SUMS_BYTES + 2 * TILE_PANEL_COLUMNS * depth) // 4
        if int8 and pool.itemsize == 2:
            self._attention, self.span_rows = Kind.ATTEND_TILES, self.pass_rows
        super().__init__(checkpoint, pool, int8=int8)

    @property
    def int8_name(self) -> str:
        return "cpu rotated int8"

    def scratch_size(self, stride: int) -> int:
        """A product needs a block's sums and one panel of bf16 tiles."""
        return max(self._scratch_size, self._attention_rows * stride, self._product_floats)

    def _project(self, norm: StoredTensor, matrix: Matrix, target: Buffer) -> None:
        self._multiply_tiles(self.residual, norm, matrix, target, Ending.STORE)

    def _gate(self, norm: StoredTensor, matrix: Matrix, target: Buffer) -> None:
        self._multiply_tiles(self.residual, norm, matrix, target, Ending.SWIGLU)

    def _add_product(self, source: Buffer, matrix: Matrix) -> None:
        self._multiply_tiles(source, None, matrix, self.residual, Ending.ADD)

    def _multiply_tiles(
        self,
        source: Buffer,
        norm: StoredTensor | None,
        matrix: Matrix,
        target: Buffer,
        ending: Ending,
    ) -> None:
        # The logits have few rows, and their error is the answer's, so they get a second byte.
        num_terms = (2 if target is self.logits else 1) if self._int8 else 3
        form = {"format": self._format, "num_terms": num_terms}
        if norm:
            self._with_vectors(Kind.TO_TERMS, source, self._terms, [padded_vector(norm)], **form)
        else:
            self._append(Kind.TO_TERMS, source, self._terms, **form)
        weights = self._weights.pack(matrix, paired=ending is Ending.SWIGLU)
        self._append(Kind.MULTIPLY_TILES, self._terms, target, ending=ending, **weights, **form)
