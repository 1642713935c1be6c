"""Find a checkpoint: a folder, or a model on the Hugging Face hub."""

import logging
import sys
from pathlib import Path

from splitserve.errors import BadInput
from splitserve.files import cache_dir, write_atomically

_WITHOUT_WEIGHTS = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]


def locate(checkpoint: str, *, with_weights: bool) -> Path:
    """The local folder of a checkpoint, downloaded if it is a hub id. `HF_TOKEN` is honoured."""
    folder = Path(checkpoint).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if checkpoint.startswith(("/", ".", "~")) or checkpoint.count("/") != 1:
        raise BadInput(
            f"unknown model {checkpoint!r}: it is not a folder, a hub id (owner/name) "
            "or a preset (llama2-70b, llama3.1-8b)"
        )
    return _download(checkpoint, with_weights)


def _download(hub_id: str, with_weights: bool) -> Path:
    patterns = _WITHOUT_WEIGHTS + (["*.safetensors"] if with_weights else [])
    # Only what was fetched whole is trusted offline, and a cut download leaves no mark of its own.
    mark = cache_dir() / "hub" / hub_id / ("weights" if with_weights else "config")
    if mark.is_file() and (Path(mark.read_text()) / "config.json").is_file():
        return Path(mark.read_text())
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    (enable_progress_bars if with_weights and sys.stderr.isatty() else disable_progress_bars)()
    try:
        folder = snapshot_download(hub_id, allow_patterns=patterns, ignore_patterns=["*/*"])
    except GatedRepoError as error:
        raise BadInput(
            f"model {hub_id!r} is gated: accept its licence on the hub and set HF_TOKEN, "
            "or give a folder with --checkpoint"
        ) from error
    except Exception as error:  # the hub client raises its own errors and its HTTP library's
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise BadInput(
            f"unknown model {hub_id!r}: no such folder, and the hub said: {reason}"
        ) from error
    write_atomically(mark, folder)
    return Path(folder)
