import tracemalloc

import pytest

from harness import text_file as module
from harness.text_file import text_file
from harness.workload.table import read_table
from splitserve.errors import BadInput


def test_finding_the_encoding_does_not_hold_the_file(tmp_path):
    path = tmp_path / "long.csv"
    path.write_bytes(b"100,20\n" * 4_000_000)
    tracemalloc.start()
    text_file(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_part_may_end_anywhere(tmp_path, monkeypatch, encoding):
    word = "café" if encoding == "cp1252" else "café \U0001f600 日本"
    lines = ["Is this a plain question?"] * 20 + [f"What does {word} mean here?"] * 20
    (path := tmp_path / "prompts.txt").write_text("\n".join(lines), encoding)
    for part_bytes in range(400, 700, 4):
        monkeypatch.setattr(module, "_PART_BYTES", part_bytes)
        with text_file(path).open() as file:
            assert file.read().splitlines() == lines


def test_another_encoding_far_into_a_file_is_named_by_its_line(tmp_path):
    lines = ["Où est le café?".encode(), *[b"A plain question. " * 50] * 2000, b"Le caf\xe9?"]
    (path := tmp_path / "prompts.txt").write_bytes(b"\n".join(lines))
    with pytest.raises(BadInput, match="line 2002: it is not in UTF-8"):
        read_table(path, {})
