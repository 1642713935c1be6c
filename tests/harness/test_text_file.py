import random
from pathlib import Path

import pytest

from harness.text_file import read_text
from harness.workload.table import read_table
from splitserve.errors import BadInput

ROOT = Path(__file__).parents[2]


def read(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    return read_text(tmp_path / "a.txt", 2**24)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_any_piece_of_prose_code_or_a_table_is_read_from_unicode(tmp_path, encoding):
    rng = random.Random(0)
    texts = [(ROOT / name).read_text() for name in ("Makefile", "docs/spec.md", "pyproject.toml")]
    for _ in range(200):
        text = rng.choice(texts).replace("```", "")
        start = rng.randrange(len(text))
        piece = text[start : start + rng.choice([8, 60, 3000])]
        piece += rng.choice(["", "é", " café \U0001f600 日本", "\u2019s \u2192 5 €"])
        assert read(tmp_path, piece.encode(encoding)) == piece


@pytest.mark.parametrize(
    "text",
    [
        "Où est le café, Zoë?",
        "I don\u2019t know \u2013 is it “5 €”?",
        "Größe und Maße",
        "¿Cómo está el niño?",
        "isl;osl\n1\xa0234;5\n",
        "A plain question. " * 100_000 + "Le café?",
    ],
    ids=lambda text: text[:10],
)
def test_western_text_is_read_from_windows_1252(tmp_path, text):
    assert read(tmp_path, text.encode("cp1252")) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Please translate 北京的历史 into English.", "gbk"),
        ("Translate привет мир", "cp1251"),
        ("東京の歴史について教えてください。", "cp932"),
        ("오늘 날씨 어때요?", "cp949"),
    ],
)
def test_another_encoding_is_refused_with_its_line(tmp_path, text, encoding):
    with pytest.raises(BadInput, match=r"a\.txt: line 2: it is not in UTF-8"):
        read(tmp_path, f"prompt\n{text}\n".encode(encoding))


def test_a_workload_that_is_taken_for_windows_1252_says_so(tmp_path):
    lines = ["Où est le café?".encode(), *[b"A plain question. " * 50] * 2000, b"Le caf\xe9?"]
    (path := tmp_path / "prompts.txt").write_bytes(b"\n".join(lines))
    assert "was read as Windows-1252" in read_table(path, {}).notes[0]
