"""For the shell launcher: print each worker's devices on this machine, a line a worker."""

import os
import sys

from deploy.topology import assign_gpus, place
from splitserve.config.layout import parse_layout
from splitserve.errors import BadInput


def main() -> None:
    kind, text = sys.argv[1:]
    try:
        layout = parse_layout(text)
        cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
        assigned = place(layout, cores, {}) if kind == "cpu" else assign_gpus(layout)
    except BadInput as error:
        sys.exit(str(error))
    print("\n".join(",".join(devices) for devices in assigned))


if __name__ == "__main__":
    main()
