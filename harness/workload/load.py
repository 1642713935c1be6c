"""From a spec's `workload` key to the workload."""

import json
import re
from pathlib import Path

import numpy as np

from harness.models import PRESETS, weights_of
from harness.workload.context import context_of
from harness.workload.mlperf_sets import MLPERF_SETS, MlperfSet
from harness.workload.workload import Workload
from splitserve.errors import BadInput
from splitserve.spec import Spec

_FIXED = re.compile(r"\s*(\d{1,12})\s*:\s*(\d{1,12})\s*", re.ASCII)
_FIXED_SAMPLES = 1024  # distinct made-up prompts, so that no server's prefix cache is flattered
_SAMPLE_FILE = Path(__file__).with_name("sample.jsonl")
_SAMPLE_OUTPUT_TOKENS = 64


def load_workload(spec: Spec) -> Workload:
    """The spec's workload; else the preset's; else the sample prompts."""
    preset = PRESETS.get(spec.model)
    name = spec.workload or (preset.workload if preset else "sample")
    if name.lower() in MLPERF_SETS:
        return _mlperf_lengths(MLPERF_SETS[name.lower()], spec)
    if fixed := _FIXED.fullmatch(name):
        return _fixed_lengths(int(fixed[1]), int(fixed[2]), spec)
    if name.lower() == "sample":
        return _sample(spec)
    raise BadInput(f"unknown workload {name!r}")


def _sample(spec: Spec) -> Workload:
    from harness.workload.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(spec)
    rows = [json.loads(line) for line in _SAMPLE_FILE.read_text().splitlines()]
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    prompts = [np.array(tokenizer.chat(chat), np.int32) for chat in chats]
    prompt_lens = np.array([len(prompt) for prompt in prompts], np.int32)
    cap = spec.max_output_tokens or _SAMPLE_OUTPUT_TOKENS
    context_of(spec).check("the longest request of sample", int(prompt_lens.max()), cap)
    return Workload(
        name="sample",
        prompt_lens=prompt_lens,
        output_lens=np.full(len(rows), cap, np.int32),
        max_output_tokens=cap,
        longest_request=int(prompt_lens.max()) + cap,
        ignore_eos=spec.ignore_eos,
        prompts=prompts,
        references=[row["reference"] for row in rows],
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


def _fixed_lengths(prompt_len: int, output_len: int, spec: Spec) -> Workload:
    name = f"{prompt_len}:{output_len}"
    if not prompt_len or not output_len:
        raise BadInput(f"workload {name}: a prompt and an answer each need at least one token")
    cap = min(output_len, spec.max_output_tokens or output_len)
    context_of(spec).check(f"workload {name}", prompt_len, cap)
    return Workload(
        name=name,
        prompt_lens=np.full(_FIXED_SAMPLES, prompt_len, np.int32),
        output_lens=np.full(_FIXED_SAMPLES, cap, np.int32),
        max_output_tokens=cap,
        longest_request=prompt_len + cap,
        notes=(f"--max-output-tokens cuts every answer to {cap}.",) if cap < output_len else (),
    )
