"""Settings as a command line, for the engines that take theirs so: vLLM and SGLang."""

import json
import re
from collections.abc import Mapping
from typing import Any

from deploy.backends.engine_keys import with_user_keys
from deploy.backends.nvidia import flag_words
from splitserve.config.deployment import Deployment
from splitserve.errors import BadInput

_KEY = re.compile(r"[a-z][a-z0-9_]*")
# Dynamo cuts a name into aliases at spaces and commas, and to SGLang a colon starts a LoRA's name.
_SEPARATORS = re.compile(r"[\s,:]")


def with_user_flags(
    planned: Mapping[str, Any], extra: Mapping[str, Any], fixed: Mapping[str, str]
) -> dict[str, Any]:
    """A user's key is a flag of the engine's, with dashes or underscores."""
    keys = {}
    for written, value in extra.items():
        key = written.lstrip("-").replace("-", "_")
        if not _KEY.fullmatch(key):
            raise BadInput(f"engine key {written!r} is no flag's name: write it like enforce_eager")
        if key.startswith("no_") and isinstance(value, bool):
            key, value = key.removeprefix("no_"), not value
        # argparse takes the start of a flag for the whole.
        is_table = isinstance(value, dict) and any(name.startswith(f"{key}.") for name in fixed)
        if key not in fixed and key not in planned and not is_table:
            for name, reason in fixed.items():
                if name.startswith(key):
                    raise BadInput(f"engine key {written} is short for {name}: {reason}")
        keys[key] = value
    return with_user_keys(planned, keys, fixed)


def command_line(settings: Mapping[str, Any], *, negates: bool) -> list[str]:
    """A false switch is written `--no-...` if the engine `negates`, and is left out otherwise."""
    words = []
    for key, value in settings.items():
        name = key.replace("_", "-")
        if value is True:
            words.append(f"--{name}")
        elif value is False:
            words += [f"--no-{name}"] if negates else []
        elif isinstance(value, list):
            words += [f"--{name}", *map(_text, value)]
        elif value is not None:
            words += flag_words(f"--{name}", _text(value))
    return words


def worker_model_name(deployment: Deployment) -> str:
    """Clients see the workers' own name for the model only under Dynamo's stock router."""
    name = _SEPARATORS.sub("_", deployment.model)
    if name != deployment.model and deployment.router == "dynamo":
        raise BadInput(
            f"with --router dynamo, {deployment.backend} cannot serve the name "
            f"{deployment.model!r}: give a --served-model-name with no space, comma or colon"
        )
    return name


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
