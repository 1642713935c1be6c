import json
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.workload.arrivals import arrival_times
from harness.workload.columns import BATCH_ROWS
from splitserve.errors import BadInput

HEADER = "timestamp,prompt_tokens,output_tokens\n"
DATES = [
    "%Y-%m-%d %H:%M:%S.%f",
    "%Y-%m-%dT%H:%M:%S.%fZ",
    "%Y-%m-%d %H:%M:%S.%f UTC",
    "%Y/%m/%d %H:%M:%S.%f",
    "%d/%m/%Y %H:%M:%S.%f",
    "%m/%d/%Y %I:%M:%S.%f %p",
    "%d.%m.%Y %H:%M:%S,%f",
    "%d %b %Y %H:%M:%S.%f",
    "%B %d, %Y %H:%M:%S.%f",
    "%a, %d %b %Y %H:%M:%S.%f +0000",
]
ROWS = st.lists(
    st.tuples(st.integers(1, 10**8), st.integers(1, 3000), st.integers(1, 1000)),
    min_size=2,
    max_size=8,
)


def trace(*times):
    return HEADER + "".join(f'"{time}",10,5\n' for time in times)


@given(
    rows=ROWS,
    names=st.sampled_from(
        [
            ("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
            ("Arrival time", "Prompt tokens", "Output tokens (count)"),
            ("time", "ISL", "OSL"),
        ]
    ),
    date=st.sampled_from(DATES),
    thousands=st.sampled_from(["", ",", ".", "\u202f", "'"]),
    separator=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    above=st.sampled_from(["", "Requests, January\n\n", "sep=;\n", "# exported\n"]),
    below=st.sampled_from(["", "\n \n", "Total"]),
)
def test_a_trace_reads_the_same_however_it_is_saved(
    load, rows, names, date, thousands, separator, line_end, encoding, above, below
):
    gaps_ms, prompts, answers = zip(*rows, strict=True)
    times_ms = np.cumsum(gaps_ms).tolist()
    stamps = [datetime(2023, 12, 27) + timedelta(milliseconds=ms) for ms in times_ms]
    lengths = [f"{prompt:_}".replace("_", thousands) for prompt in [*prompts, 1234]]
    cells = zip(
        [s.strftime(date) for s in [*stamps, stamps[-1]]], lengths, [*answers, 1], strict=True
    )
    text = above + pd.DataFrame(cells, columns=names).to_csv(index=False, sep=separator) + below
    workload = load("a.csv", text.replace("\n", line_end).encode(encoding))
    assert workload.prompt_lens.tolist() == [*prompts, 1234]
    assert workload.output_lens.tolist() == [*answers, 1]
    assert workload.arrivals_s[:-1].tolist() == [(ms - times_ms[0]) / 1000 for ms in times_ms]


@pytest.mark.parametrize(
    "times",
    [
        ("7", "8.5", "67"),
        ("7", "8,5", "67"),
        ("7 s", "8.5 s", "67 s"),
        ("7000ms", "8500ms", "67000ms"),
        ("1700000000", "1700000001.5", "1700000060"),
        ("1700000000000", "1700000001500", "1700000060000"),
        ("1700000000000000000", "1700000001500000000", "1700000060000000000"),
        ("23:59:30", "23:59:31.5", "00:00:30"),
        ("2024-03-31T01:59:30+01:00", "2024-03-31T00:59:31.5Z", "2024-03-31T03:00:30+02:00"),
        ("01/02/2024 10:00", "01/02/2024 10:00:01.5", "01/02/2024 10:01"),
    ],
)
def test_times_in_any_unit_or_zone(load, times):
    assert load("a.csv", trace(*times)).arrivals_s.tolist() == [0, 1.5, 60]


def test_a_spreadsheets_serial_dates_keep_their_bursts(load):
    workload = load("a.csv", trace(*(45000 + s / 86400 for s in (0, 0.01, 0.02, 3))))
    np.testing.assert_allclose(arrival_times(workload, 1, 4), [0, 0.01, 0.02, 3], atol=1e-5)


def test_rows_are_put_in_time_order_and_parquet_agrees(load):
    frame = pd.DataFrame({"ts": pd.to_datetime([9, 5, 6], unit="s", utc=True), "isl": [1, 2, 3]})
    for name, content in (("a.parquet", frame.to_parquet), ("a.csv", frame.to_csv())):
        workload = load(name, content, max_output_tokens=4)
        assert workload.prompt_lens.tolist() == [2, 3, 1]
        assert workload.arrivals_s.tolist() == [0, 1, 4]


def test_a_flag_leaves_the_times_out(load):
    assert load("a.csv", trace(1, "?"), columns=("time=",)).arrivals_s is None


def test_the_digest_follows_the_requests_and_not_the_file(load):
    first = load("a.csv", trace(1, 2, 4)).digest
    assert load("b.tsv", trace(11, 12, 14).replace(",", "\t")).digest == first
    assert load("a.csv", trace(1, 3, 4)).digest != first


@given(qps=st.floats(0.01, 5000), num_queries=st.integers(5, 40))
def test_a_scaled_trace_has_the_rate_and_keeps_its_bursts(load, qps, num_queries):
    times = arrival_times(load("a.csv", trace(0, 1, 2, 102, 104)), qps, num_queries)
    gaps = np.diff(times)
    assert (num_queries - 1) / times[-1] == pytest.approx(qps)
    np.testing.assert_allclose(gaps / gaps[0], np.resize([1, 1, 100, 2, 26], num_queries - 1))


def test_without_times_arrivals_are_poisson(load):
    gaps = np.diff(arrival_times(load("a.csv", "isl,osl\n5,5\n"), 50, 20_000))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.03)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (trace("01/02/2024 10:00", "02/02/2024 10:00"), "line 2: .* whether day or month is first"),
        (trace("2024-01-01 10:00", "yesterday"), "line 3: .* not a time"),
        (trace("900", "1,200"), "line 3: .* thousands or decimals"),
        (trace(*["1,200"] * BATCH_ROWS, "1,200,000"), f"line {BATCH_ROWS + 2}: "),
        ("isl,osl\n5,5\n\n-1,5\n", "line 4: 'isl' is '-1', which is not a whole number"),
        ("isl,osl\n5,5\n5.5,5\n", "line 3: 'isl' is '5.5'"),
        ("isl,osl\n5,n/a\n", "line 2: 'osl' is 'n/a', where a number should be"),
        ("isl,osl\n1,2\n3,4\n5,6\n9,12\n", "line 5 is the sum of the rows above it"),
        ("isl,ISL,osl\n1,2,3\n", "'isl' and 'ISL' are both prompt_tokens"),
        ("isl\n5\n", "no column of answer lengths"),
        ("374,44\n396,109\n", "line 1: .* no header"),
        ("isl,osl\n0,5\n", "of no tokens"),
        ("isl,osl\n", "no requests"),
    ],
    ids=lambda value: value[-30:],
)
def test_an_ambiguous_table_is_refused_with_the_line_and_the_cause(load, content, message):
    with pytest.raises(BadInput, match=message):
        load("a.csv", content)


@pytest.mark.parametrize(
    "stray", ["1970-01-01 00:00:00", "2024-01-31 11:00:00", "2042-01-31 10:00"]
)
def test_a_stray_time_is_named_and_left_out(load, stray):
    times = [f"2024-01-31 10:{minute:02}:00" for minute in range(15)]
    workload = load("a.csv", trace(*times[:7], stray, *times[7:]))
    assert workload.arrivals_s.tolist() == [60 * minute for minute in range(15)]
    assert "Left out 1 of 16 requests" in workload.notes[0] and "line 9" in workload.notes[0]


def test_a_pause_between_two_parts_of_a_trace_is_kept(load):
    times = [*range(20), *range(5000, 5020)]
    assert load("a.csv", trace(*times)).arrivals_s.tolist() == times


def turns(*rows):
    lengths = {"input_length": 10, "output_length": 5}
    return "".join(json.dumps({"session_id": name} | lengths | when) + "\n" for name, when in rows)


def test_a_later_turn_comes_its_delay_after_its_conversations_last(load):
    starts = [("a", {"timestamp": 1000}), ("b", {"timestamp": 1700})]
    later = [("a", {"delay": 4000}), *[("b", {"delay": 10_000})] * BATCH_ROWS]
    whole = ("prompt_tokens=input_length",)
    arrivals_s = load("a.jsonl", turns(*starts, *later), columns=whole).arrivals_s
    np.testing.assert_allclose(arrivals_s, [0, 0.7, 4, *(10.7 + 10 * np.arange(BATCH_ROWS))])


def test_delays_without_times_are_pauses_and_no_trace(load):
    workload = load("a.jsonl", turns(("a", {}), ("a", {"delay": 5})))
    assert len(workload) == 2 and workload.arrivals_s is None
    assert workload.sessions.pauses_s.tolist() == [0, 0.005]


def test_the_result_of_vllm_bench_is_a_trace(load):
    lists = {"input_lens": [6, 9], "output_lens": [3, 4], "start_times": [8100.25, 8101.5]}
    result = {"num_prompts": 2, "total_input_tokens": 15, "itls": [[0.1], []], **lists}
    workload = load("a.json", json.dumps(result, indent=2))
    assert (workload.prompt_lens.tolist(), workload.output_lens.tolist()) == ([6, 9], [3, 4])
    assert workload.arrivals_s.tolist() == [0, 1.25]
