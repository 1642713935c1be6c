"""A workload that is known only by histograms of its lengths, as a server's metrics give them.

Its name holds all of it, so that a stored spec needs neither the server nor the dumps:
`histogram:prompt=4000 (1-2000:10% 2001-inf:90%),answer=300 (1-500:100%),cached=60%`.
"""

import math
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.workload.context import context_of
from harness.workload.prefixes import NO_SEGMENT, Prefixes
from harness.workload.workload import Lengths, Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

_PREFIX = "histogram:"
_NUMBER = r"\d{1,19}(?:\.\d+)?(?:e-\d+)?"
_BUCKET = rf"(\d{{1,19}})-(\d{{1,19}}|inf):({_NUMBER})%"
_LENGTHS = rf"({_NUMBER}) ?\(([^()]*)\)"
_WHOLE = re.compile(rf"{_PREFIX}prompt={_LENGTHS}, ?answer={_LENGTHS}(?:, ?cached=({_NUMBER})%)?")
_EXAMPLE = "histogram:prompt=900 (1-500:20% 501-2000:80%),answer=300 (1-500:100%),cached=60%"
_NUM_SAMPLES, _NUM_PREFIX_LENGTHS = 4096, 32
_MOST_TILT = 700.0  # its exponential still fits a float
_LEAST_HIT_RATE = 0.01
_NOTICEABLE = 0.02  # of a mean, or of the prompts' tokens


class Bucket(NamedTuple):
    least: int
    most: float  # may be infinite
    share: float


class Histogram(NamedTuple):
    mean: float
    buckets: tuple[Bucket, ...]

    def __str__(self) -> str:
        parts = (f"{each.least}-{each.most:.0f}:{100 * each.share:.3g}%" for each in self.buckets)
        return f"{round(self.mean, 1):.12g} ({' '.join(parts)})"

    def draw(self, longest: int) -> Lengths:
        """Ascending. Inside the buckets they lean to one end, by as much as gives the mean.

        The lean is exponential, which of all shapes with a given mean assumes the least.
        """
        least, most, shares = np.array(self.buckets, float).T
        shares /= shares.sum()
        if (is_open := np.isinf(most)).any():  # it gets twice its start, or what the mean needs
            needed = (self.mean - shares[~is_open] @ most[~is_open]) / shares[is_open].sum()
            most[is_open] = np.maximum(2 * least[is_open] - 2, 2 * needed - least[is_open])
        least, most = np.minimum(least, longest), np.clip(most, np.minimum(least, longest), longest)
        ranks, ends = (np.arange(_NUM_SAMPLES) + 0.5) / _NUM_SAMPLES, shares.cumsum()
        of = np.searchsorted(ends, ranks)
        places = np.clip(1 - (ends[of] - ranks) / shares[of], 1e-9, 1 - 1e-9)

        def tilted(tilt: float) -> NDArray[np.float64]:
            leaning = np.log1p(places * math.expm1(tilt)) / tilt if tilt else places
            return np.asarray(least[of] + np.floor(leaning * (most - least + 1)[of]))

        low, high = -_MOST_TILT, _MOST_TILT
        for _ in range(30):
            middle = (low + high) / 2
            low, high = (middle, high) if tilted(middle).mean() < self.mean else (low, middle)
        return np.sort(np.minimum(tilted(high), most[of])).astype(np.int32)


def histogram_name(prompts: Histogram, answers: Histogram, hit_rate: float) -> str:
    cached = f",cached={100 * hit_rate:.3g}%" * (hit_rate >= _LEAST_HIT_RATE)
    return f"{_PREFIX}prompt={prompts},answer={answers}{cached}"


def is_histogram(name: str) -> bool:
    return name.startswith(_PREFIX)


def of_histogram(name: str, spec: Spec) -> Workload:
    """Metrics do not say which answer had which prompt, so the two are paired by chance."""
    prompts, answers, hit_rate = _parse(name)
    context, rng = context_of(spec), np.random.default_rng(spec.seed)
    cap = spec.max_output_tokens or context.num_tokens
    context.check("the mean request", round(prompts.mean), min(round(answers.mean), cap))
    prompt_lens = rng.permutation(prompts.draw(context.num_tokens - 1))
    room = np.minimum(context.num_tokens - prompt_lens, cap)
    output_lens = np.minimum(rng.permutation(answers.draw(context.num_tokens - 1)), room)
    notes = []
    for what, lens, given in (("prompt", prompt_lens, prompts), ("answer", output_lens, answers)):
        if abs(lens.mean() / given.mean - 1) > _NOTICEABLE:
            notes.append(
                f"The mean {what} is planned with {lens.mean():,.0f} tokens, and not "
                f"{given.mean:,.0f}, to fit its buckets, any --max-output-tokens and "
                f"{context.described}."
            )
    prefixes = None if spec.shared_prefix else _common_beginning(prompt_lens, hit_rate)
    if prefixes:
        notes.append(
            f"Cache hits are planned as one common beginning of {prefixes.lasting_len:,} tokens. "
            "If they come from conversations, which need more KV memory, plan with a log of them."
        )
    return Workload(
        name="histogram",
        prompt_lens=prompt_lens,
        output_lens=output_lens,
        max_output_tokens=int(output_lens.max()),
        longest_request=int((prompt_lens + output_lens).max()),
        prefixes=prefixes,
        notes=tuple(notes),
    )


def _parse(name: str) -> tuple[Histogram, Histogram, float]:
    wrong = BadInput(f"workload {name!r:.200}: write it like {_EXAMPLE!r}")

    def lengths(mean: str, text: str) -> Histogram:
        found = [re.fullmatch(_BUCKET, part) for part in text.split()]
        buckets = [Bucket(int(m[1]), float(m[2]), float(m[3]) / 100) for m in found if m]
        is_sound = all(1 <= least <= most and share > 0 for least, most, share in buckets)
        if not (buckets and len(buckets) == len(found) and is_sound and float(mean)):
            raise wrong
        return Histogram(float(mean), tuple(buckets))

    whole = _WHOLE.fullmatch(name.strip())
    if not whole or float(whole[5] or 0) > 100:
        raise wrong
    return lengths(whole[1], whole[2]), lengths(whole[3], whole[4]), float(whole[5] or 0) / 100


def _common_beginning(prompt_lens: Lengths, hit_rate: float) -> Prefixes | None:
    """As long as gives the hit rate. A shorter prompt has nearly as much of it as fits."""
    if hit_rate < _LEAST_HIT_RATE:
        return None
    ends = np.unique(np.sort(prompt_lens)[:: len(prompt_lens) // _NUM_PREFIX_LENGTHS] - 1)
    fitting = ends[np.searchsorted(ends, prompt_lens) - 1]
    cached = [np.minimum(fitting, end).sum() for end in ends]
    length = round(float(np.interp(hit_rate * prompt_lens.sum(), [0, *cached], [0, *ends])))
    if not length:
        return None
    ends = np.append(ends[(ends > 0) & (ends < length)], length).astype(np.int32)
    return Prefixes(
        parents=np.arange(NO_SEGMENT, len(ends) - 1, dtype=np.int32),
        ends=ends,
        last_segments=(np.searchsorted(ends, prompt_lens) - 1).astype(np.int32),
        is_stated=True,
        lasting_len=length,
    )
