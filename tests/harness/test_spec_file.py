import re
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.spec_file import MAX_SPEC_CHARACTERS, read_spec
from splitserve.config.spec import PoolSpec, Spec
from splitserve.errors import BadInput

ROOT = Path(__file__).parents[2]
CLEAN = """\
# Zoë's machine
model = "llama2-70b"
device = "rtx-pro-6000"
devices = 8
ttft_ms = 450.5
oversubscribe = true
layouts = ["8A", "3P+5D"]

[prefill]
max_num_tokens = 4096

[engine]
kv_cache_config.dtype = "fp8"
"""
SPEC = Spec(
    model="llama2-70b",
    device="rtx-pro-6000",
    devices=8,
    ttft_ms=450.5,
    oversubscribe=True,
    layouts=("8A", "3P+5D"),
    prefill=PoolSpec(max_num_tokens=4096),
    engine={"kv_cache_config": {"dtype": "fp8"}},
)
RESPELLINGS = [
    ('"rtx-pro-6000"', '"RTX PRO 6000"'),
    ('"llama2-70b"', '"Llama2-70B"'),
    ("devices = 8", 'Devices = "8"'),
    ("ttft_ms ", "TTFT-ms "),
    ("true", '"Yes"'),
    ("layouts", "layout"),
    ('["8A", "3P+5D"]', '"8A, 3P+5D"'),
    ("[prefill]", "[Prefill]"),
    ("\n", "\r\n"),
]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("specs") / "spec.toml"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_spec(path)

    return read


@given(
    respellings=st.sets(st.sampled_from(RESPELLINGS)),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    frame=st.sampled_from(["{}", "```toml\n{}```\n"]),
)
def test_a_spec_reads_the_same_however_it_is_saved(read, respellings, encoding, frame):
    text = frame.format(CLEAN)
    for old, new in sorted(respellings):
        text = text.replace(old, new)
    assert read(text.encode(encoding)) == SPEC


@given(at=st.integers(0, len(CLEAN)), junk=st.binary(max_size=3))
def test_a_damaged_spec_is_read_or_refused_and_never_crashes(read, at, junk):
    try:
        spec = read(CLEAN.encode()[:at] + junk + CLEAN.encode()[at + 1 :])
    except BadInput as error:
        assert "spec.toml" in str(error)
    else:
        assert msgspec.json.decode(msgspec.json.encode(spec), type=Spec) == spec


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("devices = 8\nsenario = 'server'", "line 2: unknown key 'senario'; did you mean scenario"),
        ("[decode]\nkv_block = 4", "line 2: unknown key 'kv_block'; did you mean kv_blocks"),
        ("[decode]\n\ndevices = 4", "line 3: .* move it above the first"),
        ("[engine]\nmax_seq_len = 9\ndevices = 4", "line 3: .* move it above the first"),
        ("\ndevice = 'h300'", "line 2: device = 'h300': choose from a100, b200"),
        ("devices = 0", "line 1: devices = 0: expected int >= 1"),
        ("ttft_ms = nan", "line 1: ttft_ms = nan"),
        ("ttft_ms = 1,500", "is not TOML: .*line 1, column 12"),
        ("seed = 1\nmodel = llama2-70b", "line 2, .* in straight quotes"),
        ("model = \u201cllama2-70b\u201d", "line 1, .* in straight quotes"),
        ("seed\xa0= 1", "line 1, .* with plain spaces"),
        ("ignore_eos = True", "line 1, .* ignore_eos = true"),
        ("a." * 201 + "a = 1", "line 1 has more than the limit of 200 dots"),
        ("devices = 8\nDEVICES = 4", "line 2: devices is given twice"),
        ("devices = 8\ndevices = 4", "line 2, .* Write each key once"),
        ("seed = 1\nlayouts = ['3P']", "line 2: layout '3P' needs one D or A pool"),
        ("seed = 1\nmodel = '北京的历史'".encode("gbk"), "line 2: it is not in UTF-8"),
        ("format = 2\nnew = 1", "has format 2"),
        ("a = " + "[" * 5000, "nested more than 64 deep"),
        ("#" * (MAX_SPEC_CHARACTERS + 1), "limit of 100,000 characters"),
        ("\n", "is empty"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_spec_is_refused_with_the_line_and_the_cause(read, content, message):
    with pytest.raises(BadInput, match=message):
        read(content)


def test_a_name_in_windows_1252_is_read(read):
    assert read("model = 'café'".encode("cp1252")).model == "café"


def test_paths_start_at_the_spec_and_then_at_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "specs/weights").mkdir(parents=True)
    for name in ("specs/trace.csv", "trace.csv", "fit.json"):
        (tmp_path / name).touch()
    (tmp_path / "specs/a.toml").write_text(
        'model = "owner/name"\ncheckpoint = "weights"\nworkload = "trace.csv"\n'
        'calibration = "fit.json"\nworker_python = "python3"\n'
    )
    monkeypatch.chdir(tmp_path)
    assert read_spec(Path("specs/a.toml")) == Spec(
        model="owner/name",
        checkpoint=str(tmp_path / "specs/weights"),
        workload=str(tmp_path / "specs/trace.csv"),
        calibration=str(tmp_path / "fit.json"),
        worker_python="python3",
    )


def test_the_manual_lists_every_key_with_its_default_and_choices():
    page = (ROOT / "docs/spec.md").read_text()
    top, pools = (
        {key: rest for key, *rest in re.findall(r"^\| `(\w+)` \| (.*?) \| (.*) \|$", part, re.M)}
        for part in page.split("## One pool's engines")
    )
    assert set(top) == set(Spec.__struct_fields__)
    assert set(pools) == set(PoolSpec.__struct_fields__)
    schema = msgspec.json.schema(Spec)["$defs"]["Spec"]["properties"]
    for key, (default, meaning) in top.items():
        value = getattr(Spec(), key)
        if isinstance(value, str | int | float):
            assert msgspec.toml.decode(f"key = {default.strip('`')}")["key"] == value, key
        for kind in schema[key].get("anyOf", [schema[key]]):
            assert all(f"`{choice}`" in default + meaning for choice in kind.get("enum", ())), key


def test_the_manuals_example_is_a_spec(read):
    example = re.search(r"```toml\n(.*?)```", (ROOT / "docs/spec.md").read_text(), re.S)[1]
    assert read(example).prefill.max_num_tokens == 4096
