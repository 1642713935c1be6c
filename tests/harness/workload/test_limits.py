"""Files that are too large, or damaged at random."""

import gzip
import io
import json
import os
import pickle
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.workload import limits
from harness.workload.formats.json_files import _values
from splitserve.errors import BadInput
from tests.harness.workload.official_shape import openorca_frame


def _parquet(frame):
    file = io.BytesIO()
    frame.to_parquet(file)
    return file.getvalue()


def _sparse(path):
    path.write_text("isl,osl\n")
    os.truncate(path, limits.MAX_FILE_BYTES + 1)


def _many_rows(path):
    pd.DataFrame({"isl": 1, "osl": 1}, range(limits.MAX_ROWS + 1)).to_parquet(path)


def _gzip_bomb(path):
    path.write_bytes(gzip.compress(b"1" * 2**24) * (limits.MAX_FILE_BYTES // 2**24 + 1))


def _repeated(head, unit, tail=b"", megabytes=48):
    """Gzipped, and within the limit on a file's size."""
    block = gzip.compress(unit * (4 * 2**20 // len(unit)), 1)
    return gzip.compress(head) + block * (megabytes // 4) + gzip.compress(tail)


def _one_text_many_times(path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(1000, np.int32), ["x" * 600_000])
    nested = pa.StructArray.from_arrays([texts], ["prompt"])
    pq.write_table(pa.table({"body": nested}), path, store_schema=False)


def _keys(count):
    return dict.fromkeys(map(str, range(count)), 1)


@pytest.mark.parametrize(
    ("name", "write", "limit"),
    [
        ("large.csv", _sparse, "536,870,912 bytes"),
        ("large.csv.gz", _gzip_bomb, "536,870,912 bytes when unpacked"),
        ("long.parquet", _many_rows, "5,000,000 rows"),
        ("long.csv", lambda p: p.write_text("isl,osl\n" + "1,1\n" * 5_100_000), "5,000,000 rows"),
        ("many.txt", lambda p: p.write_text("Hi\n" * 200_001), "200,000 prompts"),
        ("wordy.txt", lambda p: p.write_text(("x" * 10**6 + "\n") * 65), "64,000,000 characters"),
        ("tiny.json.gz", _repeated(b"[", b"1,", b"1]"), "20,000,000 values"),
        ("wrapped.json.gz", _repeated(b'{"data": [', b"{},", b"{}]}"), "20,000,000 values"),
        ("record.json.gz", _repeated(b"[[", b"[],", b"1]]", 32), "20,000,000 values"),
        ("line.jsonl.gz", _repeated(b'"a"\n"b"\n[', b"[],", b"1]"), "32,000,000 characters in"),
        ("row.csv.gz", _repeated(b"prompt,x\n", b'"' + b"a" * 99 + b'\n",'), "32,000,000 char"),
        ("blank.txt.gz", _repeated(b"Hi", b"\n"), "20,000,000 lines"),
        ("keys.json", json.dumps([_keys(50_001)]), "50,000 columns"),
        ("repeats.parquet", _one_text_many_times, "536,870,912 bytes when unpacked"),
        ("repeats.pkl", pickle.dumps([[1] * 10**4] * 10**4), "536,870,912 bytes when unpacked"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_more_than_a_limit_is_refused(load, name, write, limit):
    with pytest.raises(BadInput, match=f"more than the limit of {limit}"):
        load(name, write)


def test_a_long_run_of_accents_takes_no_quadratic_time(load):
    start_s = time.process_time()
    with pytest.raises(BadInput, match="line 1, needs"):
        load("accents.txt", "a" + "\u0301\u0316" * 300_000)
    assert time.process_time() - start_s < 20  # sorted at once, they take minutes


@pytest.mark.parametrize("name", ["calls.json", "calls.pkl"])
def test_what_is_nested_too_deeply_is_refused(load, name):
    calls = json.loads("[" * 200 + "]" * 200)
    records = [{"messages": [{"role": "assistant", "tool_calls": calls}]}]
    with pytest.raises(BadInput, match="nested more than 64 deep"):
        load(name, pickle.dumps(records) if name.endswith("pkl") else json.dumps(records))


SOUND = {
    "a.csv": b'ts,isl,osl\n31/01/2024 10:00:01.5,"1,200",7\n31/01/2024 10:00:02,30,8\n',
    "b.csv": b'ts;prompt;answer\n0,5;Hello;Hi\n2;"Why; then?";So\n',
    "a.jsonl": b'{"messages": [{"role": "user", "content": "Hi"}]}\n{"prompt": [1, 2]}\n',
    "a.json": b'{"columns": ["isl", "osl"], "data": [[1, 2], [3, 4]]}',
    "a.txt": "Hello\nthere\n".encode("utf-16"),
    "a.pkl": pickle.dumps(openorca_frame()),
    "a.parquet": _parquet(openorca_frame()),
}
NAMES = "prompt messages role content input output isl osl ts turns data columns instances system"
NAMES += " session_id agent_id delay requests t in out usage cached_tokens tools type name payload"
KEYS = st.sampled_from(NAMES.split())
JSON = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.sampled_from([True, 5, "", "user", "1:30", "\ud83d"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)


@given(st.lists(JSON | st.text('\\",[]{}#a'), min_size=1), st.sampled_from([None, 1]))
def test_a_list_is_read_item_by_item_and_refused_wherever_it_is_cut(items, indent):
    text = json.dumps(items, indent=indent)
    assert json.dumps(list(_values(text, at=1, in_list=True))) == json.dumps(items)
    for end in range(1, len(text)):
        with pytest.raises(BadInput, match="is not JSON"):
            list(_values(text[:end], at=1, in_list=True))


def assert_sound_or_refused(load, name, content):
    try:
        workload = load(name, content)
    except BadInput as error:
        assert name in str(error) and len(str(error)) < 1000
        return
    assert workload.prompt_lens.min() >= 1 and workload.output_lens.min() >= 1
    assert (workload.prompt_lens + workload.output_lens).max() <= workload.longest_request <= 4096
    assert workload.arrivals_s is None or 0 == workload.arrivals_s[0] < workload.arrivals_s[-1]


@pytest.mark.parametrize("name", SOUND)
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_and_never_crashes(load, name, data):
    content = bytearray(SOUND[name])
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(content) - 1))
        content[at : at + 1] = data.draw(st.binary(min_size=1, max_size=2))
    assert_sound_or_refused(load, name, bytes(content))


@given(
    records=st.lists(st.dictionaries(KEYS, JSON, min_size=1, max_size=4), min_size=1, max_size=3)
)
def test_any_json_is_read_or_refused_and_never_crashes(load, records):
    assert_sound_or_refused(load, "a.json", json.dumps(records[0]))
    assert_sound_or_refused(load, "a.jsonl", "\n".join(map(json.dumps, records)))
