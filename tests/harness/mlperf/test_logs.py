import contextlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from harness.mlperf import rules
from harness.mlperf.accuracy_log import CUT_MARK, answers_of, read_accuracy_log, verify_test06
from harness.mlperf.logs import read_summary
from harness.mlperf.user_conf import read_user_conf, user_conf, with_user_conf
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

HPE = "v6.0_hpe_rtxpro6000x8_server"


@pytest.fixture(scope="module")
def logs(test_data):
    return test_data / "loadgen-logs"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("logs") / "log"


def write_log(path, answers, dtype="<i4", first=lambda ids: ids[:1], count=len):
    def as_hex(ids):
        return np.asarray(ids, dtype).tobytes().hex().upper()

    entries = [
        {
            "seq_id": number,
            "qsl_idx": sample,
            "data": as_hex(ids),
            "token_data": as_hex(first(ids)),
            "token_count": count(ids),
        }
        for number, (sample, ids) in enumerate(answers)
    ]
    path.write_text(json.dumps(entries))
    return path


def test_every_published_summary_is_read_with_its_own_verdict_and_rate(logs):
    paths = sorted(logs.glob("*summary.txt"))
    assert paths
    for path in paths:
        summary = read_summary(path)
        assert summary.valid == ("INVALID" not in path.name) == (not summary.unmet)
        assert (summary.scenario == "offline") == ("offline" in path.name) == (not summary.ttft)
        line = next(each for each in path.read_text().splitlines() if "okens per second" in each)
        assert summary.tokens_per_s == float(line.split()[-1])
        if "interactive" in path.name:
            assert (summary.ttft_bound_ms, summary.tpot_bound_ms) == (450, 40)


def test_the_reference_result_has_its_published_figures(logs):
    summary = read_summary(logs / "v6.1_dell_rtxpro6000x8_server_summary.txt")
    latencies = (
        summary.ttft.mean_ms,
        summary.ttft.p99_ms,
        summary.tpot.mean_ms,
        summary.tpot.p99_ms,
    )
    assert [round(each) for each in latencies] == [494, 1104, 168, 189]
    assert (summary.target_qps, round(summary.tokens_per_s)) == (109, 28973)


def test_a_detail_log_says_what_its_summary_says(logs):
    detail, summary = (read_summary(logs / f"{HPE}_{kind}.txt") for kind in ("detail", "summary"))
    for name, value in structs.asdict(summary).items():
        expected = pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
        assert getattr(detail, name) == expected, name


@pytest.mark.parametrize(
    ("name", "scenario", "qps", "duration_s"),
    [
        (HPE, "server", 100.28, 600),
        ("v6.1_dell_rtxpro6000x8_server", "server", 109, 1200),
        ("v6.1_dell_rtxpro6000x8_offline", "offline", 170, 1200),
    ],
)
def test_a_submitters_user_conf_gives_the_rate_and_length(logs, name, scenario, qps, duration_s):
    spec = Spec(model="llama2-70b", scenario=scenario)
    spec, found_qps = with_user_conf(spec, logs / f"{name}_user.conf")
    assert (found_qps, spec.min_duration_s) == (qps, duration_s)


def test_our_user_conf_reads_back_and_a_named_model_overrides_a_star(scratch):
    spec = Spec(ttft_ms=300, tpot_ms=20, percentile=90, min_duration_s=5, min_queries=70)
    scratch.write_text(user_conf(spec, 2.5) + "*.*.target_qps = 9 # for the others\n")
    assert with_user_conf(Spec(), scratch) == (spec, 2.5)
    assert read_user_conf(scratch, "other", "Server") == {"target_qps": 9}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_summary_saved_on_windows_is_the_same(logs, scratch, encoding):
    original = logs / f"{HPE}_summary.txt"
    scratch.write_bytes(original.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_summary(scratch) == read_summary(original)


@given(st.data())
def test_a_log_cut_at_any_line_is_refused_or_gives_the_same_figures(logs, scratch, data):
    original = logs / f"{HPE}_summary.txt"
    lines = original.read_text().splitlines(keepends=True)
    scratch.write_text("".join(lines[: data.draw(st.integers(0, len(lines)))]))
    with contextlib.suppress(BadInput):
        assert read_summary(scratch) == read_summary(original)


@given(st.binary(max_size=60), st.sampled_from([b"", b":::MLLOG ", b'[{"qsl_idx":0,"data":"']))
def test_noise_is_refused_with_a_message(scratch, noise, start):
    scratch.write_bytes(start + noise)
    for read in (read_summary, read_accuracy_log):
        with pytest.raises(BadInput):
            read(scratch)


def test_a_published_int64_log_passes_test06(logs):
    entries = read_accuracy_log(logs / "v6.0_intel_test06_server_accuracy.json")
    assert entries[0].sample == 6877 and entries[0].token_ids[:2].tolist() == [0x74AF, 0x4899]
    assert verify_test06(entries, {2}, offline=False).passed


@given(
    st.lists(st.lists(st.integers(1, 200_000), min_size=1, max_size=9), min_size=1, max_size=5),
    st.sampled_from(["<i4", "<i8"]),
)
def test_the_width_of_token_ids_is_found_and_the_first_answer_counts(scratch, answers, dtype):
    write_log(scratch, [*enumerate(answers), (0, [7, 7])], dtype)
    assert [ids.tolist() for ids in answers_of(read_accuracy_log(scratch)).values()] == answers


@pytest.mark.parametrize(
    ("answer", "cheat", "failed"),
    [
        ([5, 6, 2], {}, None),
        ([5, 2, 2], {}, "eos"),
        ([5, 6, 2], {"first": lambda ids: [9]}, "first_token"),
        ([5, 6, 2], {"first": lambda ids: []}, "first_token"),
        ([5, 6, 2], {"count": lambda ids: 4}, "length"),
    ],
)
def test_test06_catches_each_way_of_inflating_a_result(scratch, answer, cheat, failed):
    entries = read_accuracy_log(write_log(scratch, [(0, answer)], **cheat))
    result = verify_test06(entries, {2}, offline=False)
    names = [name for name in ("first_token", "eos", "length") if not getattr(result, name)]
    assert names == ([failed] if failed else []) and result.passed == (not failed)


def test_a_log_cut_for_a_submission_is_named_as_such(scratch):
    scratch.write_text(f'[{{"qsl_idx": 0, "data": "01{CUT_MARK}00"}}]')
    with pytest.raises(BadInput, match="cut short for a submission"):
        read_accuracy_log(scratch)


def test_early_stopping_needs_as_many_queries_as_loadgen_asks_for():
    assert [rules.min_queries(late, 99) for late in range(3)] == [459, 662, 838]
    assert [rules.max_late(count, 99) for count in (458, 459, 661, 662)] == [None, 0, 0, 1]
    assert rules.min_queries(0, 90) == 44
