"""Has our workers write down how long each prompt spent in them, which no stock router passes on.

Python loads this if it is on PYTHONPATH. A line holds a prompt's first token and its milliseconds.
"""

import os
import sys


def install(path):
    from splitserve.engine.loop import Engine

    add, file = Engine.add, os.open(path, os.O_WRONLY | os.O_APPEND)

    def add_timed(engine, sequence, deliver, *arguments, **options):
        def deliver_timed(delivery):
            deliver(delivery)
            if delivery.times_ms:
                os.write(file, f"{sequence.tokens[0]} {sum(delivery.times_ms)}\n".encode())

        return add(engine, sequence, deliver_timed, *arguments, **options)

    Engine.add = add_timed


if "WORKER_TIMES" in os.environ and sys.orig_argv[2:4] in (["-m", "prefill"], ["-m", "decode"]):
    install(os.environ["WORKER_TIMES"])
