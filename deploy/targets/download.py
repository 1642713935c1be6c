"""Fetch a deployment's checkpoint before its workers start, so that they all find it whole."""

import sys

from splitserve.errors import SplitserveError
from splitserve.hub import locate


def download_arguments(checkpoint: str) -> list[str]:
    """What follows `python`."""
    return ["-P", "-m", "deploy.targets.download", checkpoint]


def main() -> None:
    try:
        print(f"the checkpoint is in {locate(sys.argv[1], with_weights=True)}")
    except SplitserveError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
