"""Find a checkpoint: a folder, or a model on the Hugging Face hub."""

import errno
import logging
import re
import sys
from pathlib import Path

from splitserve.errors import BadInput, RunFailed, SplitserveError
from splitserve.files import cache_dir, write_atomically

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
NO_TOKENIZER = (
    "has no tokenizer.json, which the frontend needs. If it has a tiktoken.model, as Kimi's do, "
    "docs/backends.md says how to convert that"
)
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
    # A checkpoint's own code runs only if the user gives an engine `trust_remote_code`.
    patterns = _WITHOUT_WEIGHTS + (["*.safetensors", "*.py"] if with_weights else [])
    # Only what was fetched whole is trusted offline, and a cut download leaves no mark of its own.
    mark = cache_dir() / "hub" / hub_id / ("weights" if with_weights else "config")
    if mark.is_file() and (Path(mark.read_text()) / "config.json").is_file():
        return Path(mark.read_text())
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    (enable_progress_bars if with_weights and sys.stderr.isatty() else disable_progress_bars)()
    try:
        # A mirror may describe a newer commit than it holds, so the commit is that of a file.
        commit = Path(hf_hub_download(hub_id, "config.json")).parent.name
        folder = snapshot_download(
            hub_id, revision=commit, allow_patterns=patterns, ignore_patterns=["*/*"]
        )
    except Exception as error:  # the hub client raises its own errors and its HTTP library's
        raise _explained(hub_id, error) from error
    write_atomically(mark, folder)
    return Path(folder)


def _explained(hub_id: str, error: BaseException) -> SplitserveError:
    """The client wraps most failures in one error, so the cause is found beneath it."""
    from huggingface_hub import constants, errors

    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    statuses = {c.response.status_code for c in causes if isinstance(c, errors.HfHubHTTPError)}
    reason = (str(causes[-1]).strip() or type(causes[-1]).__name__).splitlines()[0]
    instead = "or give a folder with --checkpoint"

    def is_by(kind: type[Exception]) -> bool:
        return any(isinstance(cause, kind) for cause in causes)

    if is_by(errors.GatedRepoError):
        return BadInput(
            f"model {hub_id!r} is gated: accept its licence on the hub and set HF_TOKEN, {instead}"
        )
    if is_by(errors.RemoteEntryNotFoundError):
        return BadInput(f"model {hub_id!r} is no checkpoint: the hub has no config.json for it")
    if is_by(errors.RepositoryNotFoundError) or is_by(errors.HFValidationError) or 404 in statuses:
        return BadInput(
            f"unknown model {hub_id!r}: it is no folder, and the hub has no such model "
            "(a private one needs HF_TOKEN)"
        )
    if statuses & {401, 403}:
        return BadInput(
            f"the hub refused access to {hub_id!r} ({reason}): check HF_TOKEN, {instead}"
        )
    if constants.HF_HUB_OFFLINE:
        return BadInput(f"model {hub_id!r} is not in the cache: unset HF_HUB_OFFLINE, {instead}")
    if getattr(causes[-1], "errno", None) in (
        errno.ENOSPC,
        errno.EDQUOT,
        errno.EACCES,
        errno.EROFS,
    ):
        return RunFailed(f"cannot store {hub_id!r}: {reason}; HF_HOME chooses the folder")
    return RunFailed(
        f"the hub is down or out of reach, so {hub_id!r} was not fetched ({reason}): "
        f"try again later, {instead}"
    )
