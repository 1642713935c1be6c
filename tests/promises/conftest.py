import shutil
from pathlib import Path

import pytest


# What commits 590ed98 and 3baea85 stored. Later code must never write these again.
@pytest.fixture(params=["format-1", "3baea85"])
def released(request, tmp_path):
    """A copy of one release's files."""
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "released")
