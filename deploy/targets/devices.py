"""For the shell launcher: print each worker's devices on this machine, a line a worker."""

import argparse
import os
import sys

from deploy.topology import assign_gpus, place
from splitserve.config.layout import parse_layout
from splitserve.errors import BadInput


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("cpu", "gpu"))
    parser.add_argument("layout")
    parser.add_argument("--exclusive", action="store_true", help="let no two workers share one")
    args = parser.parse_args()
    try:
        layout = parse_layout(args.layout)
        cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
        assigned = place(layout, cores, {}) if args.kind == "cpu" else assign_gpus(layout)
    except BadInput as error:
        sys.exit(str(error))
    found = len({device for devices in assigned for device in devices})
    if args.exclusive and found < layout.num_devices:
        sys.exit(f"{layout} needs {layout.num_devices} devices, and this machine has {found}")
    print("\n".join(",".join(devices) for devices in assigned))


if __name__ == "__main__":
    main()
