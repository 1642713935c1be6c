"""For the shell launcher: print each worker's devices on this machine, a line a worker."""

import argparse
import os
import sys
from typing import get_args

from deploy.topology import assign_gpus, place
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Device
from splitserve.errors import BadInput


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("cpu", "gpu"))
    parser.add_argument("layout")
    parser.add_argument(
        "--device", choices=get_args(Device), default="cpu", help="the planned kind"
    )
    parser.add_argument("--exclusive", action="store_true", help="let no two workers share one")
    parser.add_argument("--most", type=int, help="share this many, however many there are")
    args = parser.parse_args()
    try:
        layout = parse_layout(args.layout)
        cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
        if args.kind == "cpu":
            assigned = place(layout.pools, cores[: args.most], {})
        else:
            assigned = assign_gpus(
                layout.pools, args.device, may_share=not args.exclusive, most=args.most
            )
    except BadInput as error:
        sys.exit(str(error))
    found = len({device for devices in assigned for device in devices})
    if args.exclusive and found < layout.num_devices:
        sys.exit(f"{layout} needs {layout.num_devices} devices, and this machine has {found}")
    print("\n".join(",".join(devices) for devices in assigned))


if __name__ == "__main__":
    main()
