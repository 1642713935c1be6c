"""One pass over the model's program, in one call that holds no GIL."""

from splitserve.engine.cpu.kernels.amx.activations import to_terms
from splitserve.engine.cpu.kernels.amx.attention import attend_tiles
from splitserve.engine.cpu.kernels.amx.matmul import multiply_tiles
from splitserve.engine.cpu.kernels.amx.tiles import configure_tiles, release_tiles
from splitserve.engine.cpu.kernels.attention import attend
from splitserve.engine.cpu.kernels.int8 import quantize
from splitserve.engine.cpu.kernels.matmul import multiply, strip_columns
from splitserve.engine.cpu.kernels.primitives import (
    fetch_and_add,
    ints,
    kernel,
    read_counter,
    reader,
    yield_core,
)
from splitserve.engine.cpu.kernels.rope import rotate_and_store
from splitserve.engine.cpu.kernels.rotated_int8 import rotate_and_quantize
from splitserve.engine.cpu.kernels.rowwise import add_and_norm, add_bias, norm_heads, swiglu
from splitserve.engine.cpu.records import (
    COUNTERS_PER_OP,
    TILE_PANEL_COLUMNS,
    Batch,
    Format,
    Kind,
    Model,
    Op,
    Span,
)
from splitserve.engine.cpu.target import HAS_AMX, HAS_VNNI

read_model, read_batch, read_op, read_span = map(reader, (Model, Batch, Op, Span))
_SPINS_BEFORE_YIELDING = 20_000


@kernel
def forward(model_address: int, batch_address: int, thread: int) -> None:
    """Every thread of a worker calls this with the same batch.

    Threads take an op's items as they come free, and go on once all are done. So a thread that
    is late, or has lost its core between items, holds nobody up.
    """
    model, batch = read_model(model_address, 0), read_batch(batch_address, 0)
    scratch = batch.scratch + 4 * thread * batch.scratch_size
    # numba drops what `HAS_AMX` rules out before it compiles, so other CPUs never see it.
    if HAS_AMX and model.row_scales:
        configure_tiles()
    for index in range(model.num_ops):
        op = read_op(model.ops, index)
        num_rows = batch.num_sampled if op.sampled_only else batch.num_rows
        num_spans = batch.num_sampled if op.sampled_only else batch.num_spans
        if num_rows == 0:
            break
        num_items, num_shares = num_rows, model.num_threads
        if op.kind == Kind.MULTIPLY:
            num_items = op.width // strip_columns(op.format, num_rows)
        elif op.kind == Kind.MULTIPLY_TILES:
            num_items = op.width // TILE_PANEL_COLUMNS
        elif op.kv:  # RoPE or attention
            num_items = num_shares = num_spans * model.num_kv_heads
        share = (num_items + num_shares - 1) // num_shares
        taken = ints(batch.counters) + index * COUNTERS_PER_OP
        done = taken + COUNTERS_PER_OP // 2

        while True:
            first = fetch_and_add(taken, share)
            if first >= num_items:
                break
            end = min(first + share, num_items)
            if op.kind == Kind.MULTIPLY:
                multiply(op, model, batch, num_rows, first, end, scratch)
            elif op.kind == Kind.ADD_AND_NORM:
                add_and_norm(op, model, first, end)
            elif op.kind == Kind.SWIGLU:
                swiglu(op, first, end)
            elif HAS_VNNI and op.kind == Kind.QUANTIZE and op.format == Format.ROTATED_INT8:
                rotate_and_quantize(op, first, end)
            elif op.kind == Kind.QUANTIZE:
                quantize(op, first, end)
            elif op.kind == Kind.ADD_BIAS:
                add_bias(op, first, end)
            elif op.kind == Kind.NORM_HEADS:
                norm_heads(op, model, first, end)
            elif HAS_AMX and op.kind == Kind.TO_TERMS:
                to_terms(op, model, first, end, scratch)
            elif HAS_AMX and op.kind == Kind.MULTIPLY_TILES:
                multiply_tiles(op, model, num_rows, first, end, scratch)
            else:
                span, head = read_span(batch.spans, first % num_spans), first // num_spans
                if op.kind == Kind.ROTATE_AND_STORE:
                    rotate_and_store(op, model, batch, span, head)
                elif HAS_AMX and op.kind == Kind.ATTEND_TILES:
                    after = (first + 1) % num_items
                    following = read_span(batch.spans, after % num_spans), after // num_spans
                    attend_tiles(op, model, batch, span, head, following, scratch)
                else:
                    attend(op, model, batch, span, head, scratch)
            fetch_and_add(done, end - first)

        spins = 0
        while read_counter(done) < num_items:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                yield_core()
    if HAS_AMX and model.row_scales:
        release_tiles()
