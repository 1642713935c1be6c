"""Results of every shape that the page must cope with. Their figures are made up."""

from msgspec import structs

from harness.results import LayoutResult, LoadPoint, MapCell, Published, Results, Stages
from splitserve.config.deployment import Bounds, EngineSettings, WorkerGroup
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec

BOUNDS = Bounds(2000, 200)
MARKUP = "</title></style><script>alert(1)</script><img src=x onerror=alert(1)>\"'&amp;"
_ENGINE = EngineSettings(
    max_batch_size=1024, max_num_tokens=1280, max_seq_len=2048, block_size=32, num_blocks=9000
)


def point(best_qps, load):
    return LoadPoint(
        valid=load <= 1,
        qps=best_qps * load,
        tokens_per_s=270 * best_qps * min(load, 1.02),
        ttft_p99_ms=200 + 1500 * load**16,
        tpot_p99_ms=40 + 150 * load**3,
        stages=Stages(queue_ms=300 * load, prefill_ms=150, handoff_ms=12, decode_ms=400 * best_qps),
    )


def layout_result(layout, qps, basis="predicted", **changes):
    fields = structs.asdict(point(qps, 1)) | {
        "layout": layout,
        "basis": basis,
        "limited_by": "prefill 98% busy while decode idles 40%",
        "groups": tuple(WorkerGroup(pool=p, engine=_ENGINE) for p in parse_layout(layout).pools),
        "points": tuple(point(qps, load) for load in (1.25, 0.3, 0.6, 0.9, 1, 1.04)),
        "tokens_per_s_per_device": 270 * qps / 8,
    }
    return LayoutResult(**fields | changes)


def results_of(layouts, basis="predicted", **changes):
    layouts = sorted(layouts, key=lambda each: (not each.valid, -each.tokens_per_s))
    best = layouts[0].layout if layouts and layouts[0].valid else None
    fields = {
        "basis": basis,
        "best": best,
        "verdict": f"{best} is best, since its pools are in balance." if best else "All miss.",
        "layouts": tuple(layouts),
        "spec": Spec(model="llama2-70b", device="rtx-pro-6000", devices=8),
        "bounds": BOUNDS,
    }
    return Results(**fields | changes)


def failed(layout, error="decode-0 exited with status 1:\nCUDA out of memory"):
    return LayoutResult(
        layout=layout,
        basis="measured",
        valid=False,
        qps=0,
        tokens_per_s=0,
        limited_by="it could not start",
        error=error,
        log="logs/decode-0.log",
    )


def plan():
    splits = [layout_result(f"{p}P+{8 - p}D", min(38 * p, 22 * (8 - p))) for p in range(1, 8)]
    cells = [
        MapCell(
            prompt_tokens=prompt,
            output_tokens=256,
            tpot_ms=bound,
            best=None if bound == 20 else "3P+5D" if prompt > 8 * bound else "8A",
            tokens_per_s=1000 + prompt / bound * 10,
            aggregated_tokens_per_s=1000,
            too_close_to_call=prompt == 1024 and bound == 100,
        )
        for prompt in (128, 512, 1024, 2048, 3500)
        for bound in (20, 40, 100, 200)
    ]
    return results_of(
        [layout_result("8A", 100), layout_result("2P+6A", 104), *splits],
        published=Published(tokens_per_s=28973.3, source="a results table"),
        winner_map=tuple(cells),
    )


def sweep():
    ran = [
        layout_result(name, qps, "measured", stages=None, predicted=point(1.1 * qps, 1))
        for name, qps in (("8A", 100), ("3P+5D", 90))
    ]
    return results_of([*ran, failed("2P+3Dtp2")], "measured", notes=("One layout failed.",))


def unsettled():
    def ranged(layout, qps, low, high, **changes):
        ends = {"tokens_per_s_low": 270 * qps * low, "tokens_per_s_high": 270 * qps * high}
        return layout_result(layout, qps, **ends, **changes)

    layouts = [
        ranged("2P+6D", 50, 0.4, 1.3, tuned=True),
        ranged("8A", 30, 0.9, 1.1, tuned=True),
        ranged("3P+5D", 20, 0.8, 1.2, tuned=False),
    ]
    return results_of(layouts, contenders=("2P+6D", "8A"))


def closed_loop():
    """The split is faster for each user, and the aggregated layout cheaper when it is full."""

    def row(layout, step_ms, request_ms):
        def at(count):
            tpot_ms = step_ms + request_ms * count
            return LoadPoint(
                valid=tpot_ms < 30,
                concurrency=count,
                qps=count / tpot_ms,
                tokens_per_s=1000 * count / tpot_ms * (0.7 if "P" in layout else 1),
                ttft_median_ms=200 + count,
                tpot_median_ms=tpot_ms,
                ttft_p99_ms=300 + 9 * count,
                tpot_p99_ms=1.2 * tpot_ms,
            )

        points = tuple(map(at, (4, 16, 64, 256)))
        last = structs.asdict(points[-1])
        return structs.replace(layout_result(layout, 1, "measured", points=points), **last)

    layouts = [row("8A", 12, 0.15), row("4Atp2", 9, 0.3), row("2P+3Dtp2", 6, 0.09)]
    spec = Spec(model="llama2-70b", device="h200", concurrency=256, tpot_ms=30)
    return results_of(layouts, "measured", spec=spec)


def sessions():
    """The hit rate falls, and TTFT climbs, beyond the most sessions that a layout holds."""

    def row(layout, most):
        def at(load):
            hit_rate = min(0.96, 0.93 / load**2)
            changes = {"cache_hit_rate": hit_rate, "host_hit_rate": hit_rate * min(load, 1) / 2}
            return structs.replace(point(most / 50, load), sessions=round(most * load), **changes)

        points = tuple(map(at, (0.3, 0.6, 1, 1.1, 1.5)))
        return structs.replace(layout_result(layout, 1, points=points), **structs.asdict(at(1)))

    return results_of([row("8A", 400), row("3P+5D", 300)])


def single():
    return results_of([layout_result("1A", 0.4, "emulated", points=())], "emulated", spec=Spec())


def hundred():
    splits = [layout_result(f"{p}P+{72 - p}D", min(38 * p, 22 * (72 - p))) for p in range(1, 72)]
    wide = [layout_result(f"{p}Ptp2+{36 - p}Dtp2", 25 * p) for p in range(1, 29)]
    spec = Spec(model="llama2-70b", device="gb200", devices=72)
    return results_of([*splits, *wide, layout_result("72A", 100)], spec=spec)


def nothing_valid():
    missed = [
        layout_result(name, 3, valid=False, points=(), ttft_p99_ms=90_000 * n)
        for n, name in enumerate(("8A", "4P+4D"), 1)
    ]
    return results_of(missed, notes=("A TTFT bound of 95 s would be met.",))


def offline():
    bare = {"points": (), "ttft_p99_ms": None, "tpot_p99_ms": None, "stages": None}
    layouts = [layout_result("8A", 110, **bare), layout_result("3P+5D", 100, **bare)]
    return results_of(layouts, spec=Spec(model="llama2-70b", device="h200", scenario="offline"))


def all_failed():
    return results_of([failed("8A"), failed("4P+4D")], "measured")


def crowded():
    """Every column at once, with the longest names and figures."""
    names = ("12Ptp4@rtx-pro-6000+13Ddep16@gb300", "2Ptp2@h100+3Dtp4@h200", "16Atp4@h200")
    extras = {"cache_hit_rate": 0.83, "share_of_limit": 0.65, "cost_per_million_tokens": 0.00123}
    extras |= {"tokens_per_s_low": 1.1e6, "tokens_per_s_high": 2.2e6, "concurrency": 16384}
    extras |= {"ttft_median_ms": 1234, "tpot_median_ms": 45.6, "too_close_to_call": True}
    rows = [layout_result(name, 5000 - n, **extras) for n, name in enumerate(names)]
    cells = (structs.replace(cell, best=names[cell.tpot_ms > 20]) for cell in plan().winner_map)
    spec = Spec(model="llama2-70b", device="h200", price=12.5, replicas=12)
    return results_of(rows, spec=spec, winner_map=tuple(cells))


def with_text(text):
    """`text` wherever a user's or a worker's words can reach."""
    return results_of(
        [
            layout_result("8A", 100, limited_by=text),
            structs.replace(failed("1P+1D", text), log=text),
        ],
        verdict=text,
        notes=(text,),
        spec=Spec(model=text, workload=text, columns=(text,), engine={text: text}),
        published=Published(tokens_per_s=1, source=text),
    )


SHAPES = {
    each.__name__: each
    for each in (
        plan,
        sweep,
        unsettled,
        closed_loop,
        sessions,
        single,
        hundred,
        nothing_valid,
        offline,
        all_failed,
        crowded,
    )
} | {"markup": lambda: with_text(MARKUP * 3), "empty": lambda: results_of([])}
