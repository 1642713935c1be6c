"""Which kind of layout wins as prompts grow and the TPOT bound moves."""

import numpy as np
from msgspec import structs

from harness.models import bounds_of
from harness.plan.costs.machines import Machine
from harness.plan.search.candidates import kind_of, layouts_of
from harness.plan.search.layout_search import Search
from harness.plan.search.runs import Runs
from harness.plan.search.settings import Sizer
from harness.results import MapCell
from harness.workload.workload import Workload
from splitserve.config.spec import Spec

_PROMPT_FACTORS = (0.25, 1, 4)
_TPOT_FACTORS = (0.25, 0.5, 1, 2)
_TIGHT_TPOT_FACTORS = (1, 1.5, 2.5, 5)


def winner_map(
    spec: Spec, machine: Machine, workload: Workload, num_devices: int
) -> tuple[MapCell, ...]:
    """The workload with its prompts scaled, in short runs."""
    factors = _TIGHT_TPOT_FACTORS if spec.scenario == "interactive" else _TPOT_FACTORS
    context = spec.max_seq_len or machine.config.max_position_embeddings
    scaled = (_scaled(workload, factor, context) for factor in _PROMPT_FACTORS)
    by_length = {round(float(each.prompt_lens.mean())): each for each in scaled}
    return tuple(
        _cell(structs.replace(spec, tpot_ms=tpot_ms), machine, each, num_devices)
        for each in by_length.values()
        for tpot_ms in (factor * bounds_of(spec).tpot_ms for factor in factors)
    )


def _scaled(workload: Workload, factor: float, context: int) -> Workload:
    room = np.maximum(context - workload.output_lens, 1)
    prompt_lens = np.clip(np.rint(workload.prompt_lens * factor), 1, room).astype(np.int32)
    return Workload(
        name=workload.name,
        prompt_lens=prompt_lens,
        output_lens=workload.output_lens,
        max_output_tokens=workload.max_output_tokens,
        longest_request=int((prompt_lens + workload.output_lens).max()),
    )


def _cell(spec: Spec, machine: Machine, workload: Workload, num_devices: int) -> MapCell:
    sizer = Sizer(spec, machine, workload)
    layouts = list(layouts_of(num_devices, sizer.fitting_tps(), hybrids=spec.router != "dynamo"))
    search = Search(Runs(spec, workload), sizer)
    if layouts:
        search.try_best(layouts, roughly=True)
    valid = [layout for layout in search.ranked() if search.rates[layout].qps]
    best = search.score(valid[0]) if valid else 0.0
    aggregated = [search.score(layout) for layout in valid if kind_of(layout) == "aggregated"]
    others = [search.score(layout) for layout in valid if kind_of(layout) != kind_of(valid[0])]
    return MapCell(
        prompt_tokens=round(float(workload.prompt_lens.mean())),
        output_tokens=round(float(workload.output_lens.mean())),
        tpot_ms=bounds_of(spec).tpot_ms,
        best=str(valid[0]) if valid else None,
        tokens_per_s=best,
        aggregated_tokens_per_s=max(aggregated, default=0.0),
        too_close_to_call=max(others, default=0.0) > (1 - machine.error) * best,
    )
