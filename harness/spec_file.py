"""A spec from its TOML file."""

import tomllib
from pathlib import Path

import msgspec

from splitserve.errors import BadInput
from splitserve.spec import Spec


def read_spec(path: Path) -> Spec:
    try:
        return msgspec.convert(tomllib.loads(path.read_text("utf-8-sig")), Spec)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise BadInput(f"{path}: {error}") from error
