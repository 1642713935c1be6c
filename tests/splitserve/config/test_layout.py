import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.config.layout import parse_layout
from splitserve.config.worker_shape import WorkerShape
from splitserve.errors import BadInput
from tests.layouts import layouts


@given(layouts())
def test_a_layout_reads_back_however_it_is_spelled(layout):
    text = str(layout)
    for spelling in (text, re.sub(r"(?<=p)\+", "", text.lower()), text.replace("+", " + ")):
        assert parse_layout(spelling) == layout


@given(st.text("0123456789PDApdatpe+ -\u0663", max_size=12))
def test_any_text_is_a_layout_or_bad_input(text):
    with contextlib.suppress(BadInput):
        layout = parse_layout(text)
        assert parse_layout(str(layout)) == layout and layout.num_devices > 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cannot read"),
        ("0P+1D", "zero"),
        ("2P", "one D or A"),
        ("2D", "no prefill"),
        ("9999A", "limit"),
    ],
)
def test_an_impossible_layout_names_the_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        parse_layout(text)


@pytest.mark.parametrize(
    ("suffix", "shape"),
    [
        ("tp4", WorkerShape("h200", tp=4)),
        ("tep8", WorkerShape("h200", tp=8, ep=8)),
        ("dep32", WorkerShape("h200", ep=32, attention_dp=32)),
    ],
)
def test_a_suffix_gives_one_workers_shape(suffix, shape):
    layout = parse_layout(f"2Pdep4+3D{suffix}")
    assert layout.decode.shape("h200") == shape
    assert layout.num_devices == 8 + 3 * shape.num_gpus
    assert str(layout) == f"2Pdep4+3D{suffix}"


def test_a_pool_may_name_its_kind_of_gpu():
    layout = parse_layout("2ptp2@H100 + 3D@rtx-pro-6000")
    assert str(layout) == "2Ptp2@h100+3D@rtx-pro-6000"
    assert [pool.shape("b200").device for pool in layout.pools] == ["h100", "rtx-pro-6000"]
    assert parse_layout("2A").decode.shape("b200").device == "b200"
    with pytest.raises(BadInput, match="unknown GPU @h300"):
        parse_layout("2A@h300")
