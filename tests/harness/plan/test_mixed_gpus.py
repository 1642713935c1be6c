"""Pools on different kinds of GPU, from the flags to the deployment."""

import json

import pytest

from harness.cli.flags import spec_from
from harness.cli.main import parse_arguments
from harness.gpus import devices_of
from splitserve.config.layout import parse_layout
from tests.harness.mlperf.command import splitserve
from tests.harness.plan.plans import QUICK, only, planned, rows

QUESTION = f"--model llama2-70b --workload 2000:100 --tpot-ms 40 {QUICK}"
TWO_KINDS = f"{QUESTION} --device h200:2 --device h100:3"
MIXED = "3P@h100+2D@h200"


@pytest.mark.parametrize(
    ("flags", "device", "devices", "gpus", "layouts"),
    [
        ("--device H100:4", "h100", 4, {}, ()),
        ("--device h100 --device h100", "h100", None, {}, ()),
        ("--layout 8A@h100", "h100", None, {}, ("8A@h100",)),
        ("--device h200:16 --device h100:8", "h200", 24, {"h200": 16, "h100": 8}, ()),
        ("--device h200 --layout 3P@h100+2D", "h200", 5, {"h100": 3, "h200": 2}, (MIXED,)),
        (f"--layout {MIXED}", "h100", 5, {"h100": 3, "h200": 2}, (MIXED,)),
    ],
)
def test_flags_and_layouts_name_the_kinds(flags, device, devices, gpus, layouts):
    spec = spec_from(parse_arguments(["plan", *flags.split()]))
    assert (spec.device, spec.devices, spec.gpus, spec.layouts) == (device, devices, gpus, layouts)


def test_a_spec_names_them_as_a_table_and_one_flag_overrides_it(tmp_path):
    (tmp_path / "s.toml").write_text("gpus = { h200 = 16, h100 = 8 }")
    mixed, plain = (
        spec_from(parse_arguments(["plan", str(tmp_path / "s.toml"), *flags]))
        for flags in ((), ("--device", "b200"))
    )
    assert (mixed.kinds, mixed.devices) == (("h200", "h100"), 24)
    assert (plain.kinds, plain.devices) == (("b200",), None)


def test_both_ways_round_and_each_kind_alone_are_ranked():
    found = rows(TWO_KINDS)
    assert {MIXED, "2P@h200+3D@h100", "2A@h200", "3A@h100", "1P@h200+1D@h200"} <= set(found)
    for name in found:
        needs = devices_of(parse_layout(name), "cpu")
        assert needs["h200"] in (0, 2) and needs["h100"] in (0, 3) and not needs["cpu"]
    assert "With a deployment for each kind of GPU" in planned(TWO_KINDS)["verdict"]


def test_each_pool_has_its_own_gpus_costs_and_memory_and_the_kv_crosses_the_network():
    mixed = only(f"{QUESTION} --layout {MIXED}")["groups"]
    for index, device in enumerate(("h100", "h200")):
        alone = only(f"{QUESTION} --device {device} --layout 3P+2D --link network")["groups"][index]
        assert mixed[index]["costs"] == alone["costs"]
        assert mixed[index]["engine"]["weights_share"] == alone["engine"]["weights_share"]


def test_all_pools_get_a_precision_that_every_kind_has():
    groups = only(f"{QUESTION} --layout 1P@b200+1D@h200")["groups"]
    narrow = only(f"{QUESTION} --device b200 --layout 1P+1D --weights fp8")["groups"]
    assert groups[0]["engine"]["weights_share"] == narrow[0]["engine"]["weights_share"]


@pytest.mark.parametrize(("layout", "device"), [(None, None), ("3A@h100", "h100")])
def test_deploy_takes_a_mixed_plan_with_its_settings(tmp_path, layout, device):
    plan, saved = planned(TWO_KINDS), tmp_path / "plan.json"
    saved.write_text(json.dumps(plan))
    words = ("--from", saved, "--target", "shell", "--out", tmp_path / "out")
    outcome = splitserve("deploy", *words, *("--layout", layout) * bool(layout))
    assert outcome.code == 0, outcome.err
    deployment = json.loads((tmp_path / "out/deployment.json").read_text())
    wanted = rows(TWO_KINDS)[layout or plan["best"]]["groups"]
    assert [each["pool"] for each in deployment["groups"]] == [each["pool"] for each in wanted]
    assert deployment["device"] == device if layout else deployment["groups"] == wanted


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--device h200:2 --device h100", "give each once with its count"),
        ("--device h200:2 --device h200:3", "give each once with its count"),
        ("--device h200:2 --device cpu:3", "a CPU cannot be mixed"),
        ("--layout 2P@h100+3D", "name each pool's"),
        ("--device h200:2 --device h100:3 --devices 8", "give each its count"),
        ("--device h200:2 --device h100:3 --price 2", "--price is of one kind"),
        ("--device h200:2 --device h100:3 --layout 3A@h200", "needs 3 h200, and there are 2"),
        ("--device h200:2 --device h100:3 --layout 1A@b200", "needs 1 b200, and there are 0"),
        ("--device h200:70 --device h100:3", "at most 72"),
        ("--device h200:2 --device a100:4 --weights fp8", "a100 cannot compute with fp8"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(flags, cause):
    outcome = splitserve("plan", *QUESTION.split(), *flags.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert cause in outcome.err and outcome.err.count("\n") == 1
