"""From a spec's `workload` key to the workload."""

import dataclasses
import difflib
import os
from pathlib import Path

import numpy as np
from msgspec import structs

from harness.models import PRESETS, weights_of
from harness.workload.columns import Field, parse_chosen
from harness.workload.context import context_of
from harness.workload.from_table import of_lengths, of_prompts
from harness.workload.histogram import is_histogram, of_histogram
from harness.workload.length_ranges import of_ranges, parse_ranges
from harness.workload.made_up_chat import is_chat, made_up_chat
from harness.workload.metrics.scrapes import is_url, without_secrets
from harness.workload.metrics.traffic import traffic_of
from harness.workload.mlperf_sets import MLPERF_SETS, MlperfSet
from harness.workload.shared_prefix import with_shared_prefix
from harness.workload.table import read_table
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

_NAMES = ("sample", "chat", *MLPERF_SETS)
_SAMPLE_FILE = Path(__file__).with_name("sample.jsonl")
_SAMPLE_OUTPUT_TOKENS = 64


def load_workload(spec: Spec, *, by_turns: bool = True) -> Workload:
    """The spec's workload; else the preset's; else the sample prompts.

    Without `by_turns`, a file's row is one request even if it is a whole conversation.
    """
    workload = _named(spec, by_turns)
    if spec.shared_prefix:
        return with_shared_prefix(workload, spec.shared_prefix, spec.seed)
    return workload


def _named(spec: Spec, by_turns: bool) -> Workload:
    preset = PRESETS.get(spec.model)
    name = spec.workload or (preset.workload if preset else "sample")
    if spec.columns and is_built_in(name):
        raise BadInput(f"--column is for a workload file, and {without_secrets(name)} is built in")
    if is_histogram(name):
        return of_histogram(name, spec)
    if name.lower() in MLPERF_SETS:
        return _mlperf_lengths(MLPERF_SETS[name.lower()], spec)
    if ranges := parse_ranges(name):
        return of_ranges(*ranges, spec)
    if is_chat(name):
        return made_up_chat(name, spec)
    if name.lower() == "sample":
        return _sample(spec)
    if traffic := traffic_of(spec):
        return of_histogram(traffic.workload, spec)
    return _from_file(Path(os.path.expanduser(name)), spec, by_turns)


def is_built_in(name: str) -> bool:
    """Whether it names no file."""
    is_made_up = name.lower() in _NAMES or is_chat(name) or parse_ranges(name) is not None
    return is_made_up or is_histogram(name) or is_url(name)


def _from_file(path: Path, spec: Spec, by_turns: bool = False) -> Workload:
    if not os.path.exists(path):
        close = difflib.get_close_matches(path.name.lower(), _NAMES, 1)
        raise BadInput(
            f"unknown workload {str(path)!r:.300}: it is not a file, {', '.join(_NAMES)} "
            "or lengths such as 1000:500 or 800-1000:400-500"
            + (f"; did you mean {close[0]}?" if close else "")
        )
    chosen, context = parse_chosen(spec.columns), context_of(spec)
    try:
        table = read_table(path, chosen)
        if not table.prompts:
            return of_lengths(path.name, table, spec, context)
        by_turns = by_turns and chosen.get(Field.SESSION) != ""
        return of_prompts(path.name, table, spec, context, by_turns)
    except BadInput as error:
        raise BadInput(f"workload {path}: {error}") from error


def _sample(spec: Spec) -> Workload:
    cap = spec.max_output_tokens or _SAMPLE_OUTPUT_TOKENS
    # Small models write far more than these references do, so every answer is expected to be cut.
    workload = _from_file(
        _SAMPLE_FILE, structs.replace(spec, max_output_tokens=cap, ignore_eos=True)
    )
    return dataclasses.replace(
        workload, name="sample", ignore_eos=spec.ignore_eos or workload.prompts is None
    )


def _mlperf_lengths(data: MlperfSet, spec: Spec) -> Workload:
    weights = weights_of(spec)
    prompt_lens = data.prompt_lens()
    cap = spec.max_output_tokens or data.max_output_tokens
    # Any prompt of the real set may get the longest answer, and an engine must not cut it.
    context_of(spec).check(f"the longest request of {data.name}", int(prompt_lens.max()), cap)
    expected = np.minimum(data.output_lens(weights), cap)
    return Workload(
        name=data.name,
        prompt_lens=prompt_lens,
        output_lens=np.full_like(expected, cap) if spec.ignore_eos else expected,
        max_output_tokens=cap,
        longest_request=int(prompt_lens.max()) + cap,
        notes=() if spec.ignore_eos else (data.answers_note(weights),),
    )
