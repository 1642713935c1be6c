"""Runs MLCommons' own tools, from a checkout of mlcommons/inference, on our output.

`python mlcommons.py SCRIPT ARGUMENTS` runs its scoring script without a network.
"""

import re
import runpy
import subprocess
import sys
from types import ModuleType, SimpleNamespace

# These lines only say that others came before them.
_ECHOES = re.compile(r"Some .* Checks failed|NoResults|SUMMARY|Execution of check .* skipped")


def objections(checkout, submission, scratch):
    """The submission checker's errors and warnings, with no check switched off."""
    words = ("--input", submission, "--version", "v6.1", "--csv", scratch / "summary.csv")
    done = _python("-m", "submission_checker.main", *words, cwd=checkout / "tools/submission")
    assert "SUMMARY" in done.stdout, done.stdout
    lines = re.findall(r" (?:ERROR|WARNING)\] (.*)", done.stdout)
    return [line for line in lines if not _ECHOES.match(line)]


def scores(checkout, log, dataset, checkpoint):
    words = ("--mlperf-accuracy-file", log, "--dataset-file", dataset, "--dtype", "int32")
    script = checkout / "language/llama2-70b/evaluate-accuracy.py"
    done = _python(__file__, script, "--checkpoint-path", checkpoint, *words)
    assert not done.returncode, done.stdout
    printed = done.stdout.rpartition("Results")[2]
    pairs = re.findall(r"'(\w+)': (?:np\.\w+\(|')?([\d.]+)", printed)
    return {name: float(value) for name, value in pairs}


def verdict_of_test06(checkout, logs, scenario, scratch):
    script = checkout / "compliance/TEST06/run_verification.py"
    done = _python(script, "-c", logs, "-o", scratch, "-s", scenario, "-d", "int32")
    assert not done.returncode, done.stdout
    return (scratch / "TEST06/verify_accuracy.txt").read_text()


def _python(*words, cwd=None):
    command = [sys.executable, "-B", *map(str, words)]
    return subprocess.run(
        command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )


def _rouge(predictions, references, use_stemmer, use_aggregator):
    """What the hub's `rouge` metric returns when it does not aggregate."""
    from rouge_score.rouge_scorer import RougeScorer

    assert not use_aggregator
    names = ("rouge1", "rouge2", "rougeL", "rougeLsum")
    scored = list(map(RougeScorer(names, use_stemmer).score, references, predictions))
    return {name: [each[name].fmeasure for each in scored] for name in names}


def _run_offline():
    import multiprocessing.dummy

    import nltk

    sys.modules["evaluate"] = evaluate = ModuleType("evaluate")
    evaluate.load = lambda _: SimpleNamespace(compute=_rouge)
    multiprocessing.Pool = multiprocessing.dummy.Pool  # threads, which see these stand-ins
    nltk.download = lambda *_: None
    try:
        nltk.sent_tokenize("One.")
    except LookupError:
        nltk.sent_tokenize = nltk.tokenize.PunktSentenceTokenizer().tokenize
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _run_offline()
