"""What the host promises the kernels about a step."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from splitserve.engine.gpu.batch import DECODE_FIELDS, SPAN_FIELDS, lay_out, pack, pad, unpack
from splitserve.engine.gpu.tiles import Tile, Tiling
from splitserve.engine.runner import Chunk, Sampling


@given(st.lists(st.integers(1, 40_000), min_size=1, max_size=16), st.integers(1, 200))
def test_spans_cover_each_decode_s_keys_once_and_fit_the_graph(contexts, num_spans):
    tiling = Tiling(Tile(128, 64, 8, 3), Tile(16, 32, 4, 3), 32, num_spans, 128)
    batch = lay_out([Chunk([0], n - 1, [0] * 40, Sampling()) for n in contexts], 1000, tiling)
    spans = np.reshape(batch.decode_spans, (-1, SPAN_FIELDS))
    for row, first, end in np.reshape(batch.decodes, (-1, DECODE_FIELDS)):
        rows, *_, first_keys, end_keys = spans[first:end].T
        assert set(rows) == {row}
        assert [*first_keys, contexts[row]] == [0, *end_keys]

    captured = lay_out([], 1000, tiling)
    for each in (batch, captured):
        pad(each, 16, tiling)
    views = unpack(pack(batch), captured)
    assert [view.tolist()[: len(part)] for view, part in zip(views, batch, strict=True)] == [*batch]
