import shutil
from pathlib import Path

import pytest


@pytest.fixture
def released(tmp_path):
    """A copy of what commit 590ed98 offered and stored. Later code must never write those again."""
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "released")
