"""Runs the command line in this process, or says how to run it in another."""

import contextlib
import io
import json
import signal
import sys
from dataclasses import dataclass

from harness.cli.main import main


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def document(self):
        return json.loads(self.out)


def splitserve(*words):
    out, err, on_term = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM)
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = main([str(word) for word in words])
    finally:
        signal.signal(signal.SIGTERM, on_term)
    return Outcome(code, out.getvalue(), err.getvalue())


def command_line(*words):
    code = "import sys; from harness.cli.main import main; sys.exit(main())"
    return [sys.executable, "-c", code, *map(str, words)]
