"""Fetch a deployment's checkpoint before its workers start, so that they all find it whole."""

import argparse
import sys
from pathlib import Path

from deploy.backends import backend_of
from deploy.backends.builtin import module_arguments
from splitserve.config.deployment import Deployment
from splitserve.errors import SplitserveError
from splitserve.files import read_json
from splitserve.hub import locate


def download_arguments(checkpoint: str, config_dir: str) -> list[str]:
    """What follows `python`."""
    return [*module_arguments("deploy.targets.download", config_dir), checkpoint]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deployment", type=Path, help="refuse a checkpoint that it does not fit")
    parser.add_argument("checkpoint")
    args = parser.parse_args()
    try:
        if args.deployment:
            deployment = read_json(args.deployment, Deployment)
            folder = locate(args.checkpoint, with_weights=False)
            backend_of(deployment).check_config(deployment, folder)
        print(f"the checkpoint is in {locate(args.checkpoint, with_weights=True)}")
    except SplitserveError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
