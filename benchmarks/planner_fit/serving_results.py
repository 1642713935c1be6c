"""InferenceX's closed-loop results, and what the planner predicts for each."""

import csv
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from benchmarks.planner_fit.replay import Replay
from harness.plan.costs.calibration import Correction
from harness.plan.costs.closed_loop import closed_loop_figures
from harness.plan.costs.fitted import Constants
from harness.plan.costs.steady import Floats
from harness.plan.from_spec.questions import question_of
from harness.plan.pools import with_costs
from harness.plan.question import Question
from harness.workload.load import load_workload
from splitserve.config.engines import Kernels
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.spec import Count, Device, Fraction, Positive, Spec, Weights
from splitserve.errors import BadInput

# One run repeated differs by a few percent in tokens/s and TPOT, and by a third in TTFT. A split's
# TTFT is what remains when the rest is subtracted, and is erratic.
_WEIGHTS, _SPLIT_WEIGHTS = np.array([1.0, 1.0, 0.6]), np.array([1.0, 1.0, 0.1])
# Of a configuration that was pooled over more containers, runs differ by a median 21%.
_MOST_IMAGES = 2


class ServingRow(msgspec.Struct, frozen=True, kw_only=True):
    """The table's own columns. `tp` is always the GPUs of one worker."""

    model: str
    gpu: Device
    engine: Kernels
    precision: Weights
    isl: Count
    osl: Count
    length_range_ratio: Fraction
    concurrency: Count
    workers: Count
    tp: Count
    ep: Count
    attention_dp: bool
    prefill_workers: int = 0
    prefill_tp: Count = 1
    prefill_ep: Count = 1
    prefill_attention_dp: bool = False
    speculation: str | None = None
    gpus: Count
    output_tokens_per_s: Positive
    tpot_ms: Positive
    ttft_ms: Positive | None = None
    checkpoint: str = ""
    images: Count = 1

    @property
    def name(self) -> str:
        return self.model.rpartition("/")[2]

    @property
    def workload(self) -> str:
        ranges = (f"{int(self.length_range_ratio * most)}-{most}" for most in (self.isl, self.osl))
        return ":".join(ranges)

    def spec(self, configs: Path) -> Spec:
        """With the checkpoint's own config if there is one, else the base model's."""
        own = configs / (self.checkpoint or self.model).rpartition("/")[2]
        return Spec(
            model=str((own if own.is_dir() else configs / self.name).resolve()),
            device=self.gpu,
            backend=self.engine,
            weights=self.precision,
            workload=self.workload,
            concurrency=self.concurrency,
            speculation=self.speculation,
            layouts=(str(self.layout),),
        )

    @property
    def layout(self) -> Layout | None:
        """None if a pool has no suffix, as one with attention-dp and sliced experts has none."""
        role = Role.DECODE if self.prefill_workers else Role.AGGREGATED
        decode = _pool(role, self.workers, self.tp, self.ep, self.attention_dp)
        if not self.prefill_workers:
            return Layout(None, decode) if decode else None
        sizes = (self.prefill_workers, self.prefill_tp, self.prefill_ep)
        prefill = _pool(Role.PREFILL, *sizes, self.prefill_attention_dp)
        return Layout(prefill, decode) if prefill and decode else None


def _pool(role: Role, count: int, num_gpus: int, ep: int, has_attention_dp: bool) -> Pool | None:
    if has_attention_dp:
        return Pool(role, count, 1, ep, num_gpus) if ep == num_gpus else None
    return Pool(role, count, num_gpus, ep) if ep in (1, num_gpus) else None


def read_serving_rows(path: Path) -> list[ServingRow]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            cells = [{k: v for k, v in row.items() if k and v} for row in csv.DictReader(file)]
        return msgspec.convert(cells, list[ServingRow], strict=False)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, csv.Error, msgspec.ValidationError) as error:
        raise BadInput(f"{path} is not a table of serving results: {error}") from error


class ServingReplay(Replay):
    """As `splitserve plan --concurrency N --layout L` predicts the row."""

    def __init__(self, row: ServingRow, configs: Path) -> None:
        assert row.layout is not None
        spec = row.spec(configs)
        question = _question_of(
            msgspec.json.encode(structs.replace(spec, layouts=(), concurrency=1))
        )
        super().__init__(spec, row.layout, question.with_load(concurrency=row.concurrency))
        self.row = row
        self.measured = np.log([row.output_tokens_per_s, row.tpot_ms, row.ttft_ms or 1])
        weights = _SPLIT_WEIGHTS if row.prefill_workers else _WEIGHTS
        self.weights = weights * [1, 1, bool(row.ttft_ms)]

    def estimated(self, constants: Constants) -> Floats:
        groups = self.repriced(constants)
        return np.log(closed_loop_figures(groups, self.load.request, self.row.concurrency))

    def simulated(self, constants: Constants, edge: Correction | None = None) -> Floats:
        groups = self.repriced(constants)  # a closed loop's settings do not depend on its costs
        groups = with_costs(groups, edge.apply) if edge else groups
        point = self.load.point(self.load.run(groups, self.row.concurrency))
        return np.log([point.tokens_per_s, point.tpot_median_ms or 0, point.ttft_median_ms or 0])


@cache
def _question_of(encoded_spec: bytes) -> Question:
    """Reading a model's layers is the slow part, and all its layouts and loads share them."""
    spec = msgspec.json.decode(encoded_spec, type=Spec)
    return question_of(spec, load_workload(spec))


def serving_replays(path: Path) -> list[ServingReplay]:
    """The trusted rows that a layout can express. `configs/` lies beside the table."""
    rows = [row for row in read_serving_rows(path) if row.images <= _MOST_IMAGES]
    return [ServingReplay(row, path.with_name("configs")) for row in rows if row.layout]
