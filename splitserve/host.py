"""What differs on a machine that is not Linux, which can plan and measure but cannot serve."""

import os
import sys

from splitserve.errors import BadInput

IS_LINUX = sys.platform == "linux"


def num_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if IS_LINUX else os.cpu_count() or 1


def require_linux(what: str, instead: str) -> None:
    if not IS_LINUX:
        raise BadInput(f"{what} needs Linux, where Dynamo and NIXL run: {instead}")
