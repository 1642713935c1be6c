"""Which kind of layout wins as prompts grow and the TPOT bound moves."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import structs

from harness.plan.explain.ranking import TIE
from harness.plan.progress import in_parallel
from harness.plan.search.candidates import Candidates, complexity, kind_of
from harness.plan.search.most_load import ranked, try_roughly
from harness.plan.search.trials import Trials
from harness.results import LayoutResult, MapCell
from harness.workload.workload import Workload
from splitserve.config.layout import Layout, parse_layout

_PROMPT_FACTORS = (0.25, 1, 4)
_TPOT_FACTORS = (0.25, 0.5, 1, 2)
_TIGHT_TPOT_FACTORS = (1, 1.5, 2.5, 5)


def winner_map(
    plan: Trials,
    rows: Sequence[LayoutResult],
    candidates_of: Callable[[Trials], Candidates],
    *,
    is_tight: bool,
) -> tuple[MapCell, ...]:
    """The workload with its prompts scaled, among the plan's own candidates.

    The cell of the plan's own question is its `rows`. The others come from short runs.
    """
    question, workload, bounds = plan.question, plan.load.workload, plan.load.bounds
    context = question.choices.max_seq_len or question.machines[0].config.max_position_embeddings
    scaled = (_scaled(workload, factor, context) for factor in _PROMPT_FACTORS)
    by_length = {_mean_prompt(each): each for each in scaled} | {_mean_prompt(workload): workload}
    headline = {parse_layout(row.layout): row.tokens_per_s for row in rows if row.valid}

    def cell(workload_and_factor: tuple[Workload, float]) -> MapCell:
        each, factor = workload_and_factor
        if each is workload and factor == 1:
            return _cell(plan, headline)
        changed = structs.replace(bounds, tpot_ms=factor * bounds.tpot_ms)
        plan.progress.stage = (
            f"mapping {_mean_prompt(each):,}-token prompts at TPOT {changed.tpot_ms:g} ms"
        )
        trials = Trials(question.with_load(workload=each, bounds=changed))
        try_roughly(trials, candidates_of(trials))
        valid = [layout for layout in ranked(trials) if trials.score(layout) > 0]
        tied = [each for each in valid if TIE * trials.score(each) >= trials.score(valid[0])]
        order = (*sorted(tied, key=complexity), *valid[len(tied) :])
        return _cell(trials, {layout: trials.score(layout) for layout in order})

    factors = _TIGHT_TPOT_FACTORS if is_tight else _TPOT_FACTORS
    return tuple(in_parallel(cell, [(each, f) for each in by_length.values() for f in factors]))


def _mean_prompt(workload: Workload) -> int:
    return round(float(workload.prompt_lens.mean()))


def _scaled(workload: Workload, factor: float, context: int) -> Workload:
    room = np.maximum(context - workload.output_lens, 1)
    prompt_lens = np.clip(np.rint(workload.prompt_lens * factor), 1, room).astype(np.int32)
    longest = int((prompt_lens + workload.output_lens).max())
    tree = workload.prefixes and dataclasses.replace(
        workload.prefixes,
        ends=np.rint(workload.prefixes.ends * factor).astype(np.int32),
        lasting_len=round(workload.prefixes.lasting_len * factor),
    )
    return dataclasses.replace(
        workload, prompt_lens=prompt_lens, prompts=None, prefixes=tree, longest_request=longest
    )


def _cell(trials: Trials, tokens_per_s: dict[Layout, float]) -> MapCell:
    """`tokens_per_s` has the valid layouts, the winner first."""
    workload, best = trials.load.workload, next(iter(tokens_per_s), None)
    aggregated = [rate for layout, rate in tokens_per_s.items() if layout.prefill is None]
    best_rate = tokens_per_s[best] if best else 0.0
    others = [
        rate for each, rate in tokens_per_s.items() if best and kind_of(each) != kind_of(best)
    ]
    return MapCell(
        prompt_tokens=_mean_prompt(workload),
        output_tokens=round(float(workload.output_lens.mean())),
        tpot_ms=trials.load.bounds.tpot_ms,
        best=str(best) if best else None,
        tokens_per_s=best_rate,
        aggregated_tokens_per_s=next(iter(aggregated), 0.0),
        too_close_to_call=max(others, default=0.0) > (1 - trials.question.error) * best_rate,
    )
