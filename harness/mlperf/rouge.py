"""ROUGE as MLPerf computes it: stemmed F-measures, and their plain mean times 100."""

import multiprocessing
import signal
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import msgspec
import numpy as np

from harness.mlperf.accuracy_log import Ids
from harness.workload.tokenizer import Tokenizer
from splitserve.errors import BadInput
from splitserve.host import num_usable_cores

_METRICS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_PAIRS_A_PROCESS = 500  # fewer are scored before another process has started
SENTENCE_NOTE = (
    "NLTK's punkt_tab data is not installed, so sentences were split without it, and rougeLsum "
    "may differ a little from MLPerf's: `python -m nltk.downloader punkt_tab` gets it."
)


class Scores(msgspec.Struct, frozen=True, kw_only=True):
    """The fields have the names that MLPerf's scripts print and its checker reads."""

    rouge1: float
    rouge2: float
    rougeL: float
    rougeLsum: float
    gen_len: int  # characters in all
    gen_num: int
    gen_tok_len: int
    tokens_per_sample: float


def score(
    answers: Mapping[int, Ids], references: Sequence[str | None], tokenizer: Tokenizer
) -> Scores:
    """A sample with no reference counts towards the lengths only."""
    texts, pairs = [], []
    for sample, token_ids in answers.items():
        if sample >= len(references):
            raise BadInput(
                f"the log answers sample {sample:,}, but the workload has {len(references):,}: "
                "give the workload that the log was made with"
            )
        if len(token_ids) and not 0 <= token_ids.min() <= token_ids.max() < 2**31:
            raise BadInput(f"the answer to sample {sample:,} is not token ids: check --dtype")
        texts.append(_sentence_a_line(tokenizer.decode(token_ids.tolist())))
        if (reference := references[sample]) is not None:
            pairs.append((_sentence_a_line(reference), texts[-1]))
    if not pairs:
        raise BadInput("none of the samples that were answered has a reference")
    means = np.mean(_score_all(pairs), axis=0)
    rouge1, rouge2, rouge_l, rouge_lsum = (round(float(mean) * 100, 4) for mean in means)
    num_tokens = sum(map(len, answers.values()))
    return Scores(
        rouge1=rouge1,
        rouge2=rouge2,
        rougeL=rouge_l,
        rougeLsum=rouge_lsum,
        gen_len=sum(map(len, texts)),
        gen_num=len(answers),
        gen_tok_len=num_tokens,
        tokens_per_sample=round(num_tokens / len(answers), 1),
    )


@cache
def has_sentence_data() -> bool:
    import nltk

    try:
        nltk.sent_tokenize("One.")
    except LookupError:
        return False
    return True


@cache
def _splitter() -> Callable[[str], list[str]]:
    import nltk

    untrained = nltk.tokenize.PunktSentenceTokenizer()
    split: Callable[[str], list[str]] = (
        nltk.sent_tokenize if has_sentence_data() else untrained.tokenize
    )
    return split


def _sentence_a_line(text: str) -> str:
    return "\n".join(_splitter()(text.strip()))


def _score_all(pairs: list[tuple[str, str]]) -> list[list[float]]:
    """`rouge-score` is pure Python, and MLPerf's data would take one core many minutes."""
    num_processes = min(num_usable_cores(), len(pairs) // _PAIRS_A_PROCESS)
    if num_processes < 2:
        return _score_each(pairs)
    parts = [pairs[start : start + 100] for start in range(0, len(pairs), 100)]
    context = multiprocessing.get_context("spawn")
    with context.Pool(num_processes, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        return [row for part in pool.imap(_score_each, parts) for row in part]


def _score_each(pairs: list[tuple[str, str]]) -> list[list[float]]:
    from rouge_score import rouge_scorer, tokenizers

    # Passing the tokenizer that it would choose keeps the library from logging that choice.
    scorer = rouge_scorer.RougeScorer(_METRICS, tokenizer=tokenizers.DefaultTokenizer(True))
    scored = (scorer.score(reference, answer) for reference, answer in pairs)
    return [[each[metric].fmeasure for metric in _METRICS] for each in scored]
