"""Fetch a deployment's checkpoint before its workers start, so that they all find it whole."""

import argparse
import sys
import uuid
from pathlib import Path

from deploy.backends import backend_of
from deploy.backends.builtin import module_arguments
from splitserve.config.deployment import Deployment
from splitserve.errors import SplitserveError
from splitserve.files import read_json
from splitserve.hub import locate


def download_arguments(checkpoint: str, config_dir: str, link: str | None = None) -> list[str]:
    """What follows `python`. It prints the checkpoint's folder."""
    linking = ["--link", link] if link else []
    return [*module_arguments("deploy.targets.download", config_dir), *linking, checkpoint]


def with_folder(words: list[str], folder: str) -> list[str]:
    """A worker's arguments, with the fetched folder as its model.

    Given a hub id, TensorRT-LLM would fetch the repository again with every other format in it.
    """
    follows = zip(["", *words], words, strict=False)
    return [folder if flag in ("--model", "--model-path") else word for flag, word in follows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deployment", type=Path, help="refuse a checkpoint that it does not fit")
    parser.add_argument("--link", type=Path, help="make this a link to the checkpoint's folder")
    parser.add_argument("checkpoint")
    args = parser.parse_args()
    try:
        if args.deployment:
            deployment = read_json(args.deployment, Deployment)
            folder = locate(args.checkpoint, with_weights=False)
            backend_of(deployment).check_config(deployment, folder)
        folder = locate(args.checkpoint, with_weights=True)
    except SplitserveError as error:
        sys.exit(f"error: {error}")
    if args.link:
        args.link.parent.mkdir(parents=True, exist_ok=True)
        fresh = args.link.with_name(uuid.uuid4().hex)  # other workers' downloads may do the same
        fresh.symlink_to(folder)
        fresh.replace(args.link)
    print(folder)


if __name__ == "__main__":
    main()
