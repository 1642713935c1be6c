"""`splitserve deploy`, from stored results."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import yaml

from deploy.backends import BACKENDS
from harness.cli.main import main
from harness.models import PRESETS
from harness.plan.pools import with_generating
from harness.results import LayoutResult, LoadPoint, Results, read_results
from harness.spec_file import read_spec
from splitserve.config.deployment import Bounds, Deployment, PlannedLoad
from splitserve.config.layout import parse_layout
from splitserve.errors import BadInput
from splitserve.files import read_json, write_json
from tests.deploy.deployments import AWKWARD, deployment_of, planned
from tests.deploy.targets.written import written

EXAMPLES = Path(__file__).parents[3] / "examples"
RDMA = ["--worker-resource", "rdma/ib=1"]


@pytest.fixture
def deploy(tmp_path, monkeypatch, capsys):
    """Runs the command on a made-up sweep, whose settings no planner would choose."""
    rows = tuple(
        LayoutResult(
            layout=layout,
            basis="measured",
            valid=qps > 0,
            qps=qps,
            tokens_per_s=270 * qps,
            limited_by="TPOT",
            groups=deployment_of(layout, engine={"max_batch_size": 77}).groups,
        )
        for layout, qps in (("3P+5D", 101.5), ("8A", 90.0), ("7P+1D", 0.0))
    )
    spec = read_spec(EXAMPLES / "llama2-70b-server.toml")
    sweep = Results(
        basis="measured",
        best="3P+5D",
        verdict="",
        layouts=rows,
        spec=spec,
        bounds=Bounds(2000, 200),
    )
    write_json(tmp_path / AWKWARD / "results.json", sweep)
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        given = ["--from", AWKWARD, "--target", "shell", "--out", "out", "--json", *flags]
        code, output = main(["deploy", *given]), capsys.readouterr()
        assert code in (0, 2) and (code == 0 or not output.out)
        return output.err if code else json.loads(output.out)

    return run


def engine(name):
    return yaml.safe_load(Path(f"out/{name}-tp1.yaml").read_text())


@pytest.mark.parametrize("target", ["shell", "compose", "kubernetes"])
def test_the_winner_keeps_its_settings_and_its_rate(deploy, target):
    layout, qps = ("8A", 90.0) if target == "kubernetes" else ("3P+5D", 101.5)
    summary = deploy("--target", target, *(["--layout", layout] if target == "kubernetes" else []))
    assert (summary["layout"], summary["qps"], summary["basis"]) == (layout, qps, "measured")
    assert summary["files"] == sorted(path.name for path in Path("out").glob("[!.]*"))
    assert engine("aggregated" if layout == "8A" else "decode")["max_batch_size"] == 77
    assert f"llama2-70b.Server.target_qps = {qps}\n" in Path("out/user.conf").read_text()
    assert any("--image" in note for note in summary["notes"]) == (target == "kubernetes")


def test_a_sweeps_batched_stream_is_noted_and_can_be_changed_alone(deploy):
    assert any("50 tokens a chunk" in note for note in deploy()["notes"])
    open_ports = BACKENDS["trtllm"].open_ports(parse_layout("3P+5D"))
    assert deploy("--stream-interval", "1")["notes"] == open_ports
    assert (engine("decode")["stream_interval"], engine("decode")["max_batch_size"]) == (1, 77)


def test_another_setting_has_the_layout_planned_afresh(deploy):
    summary = deploy("--layout", "1A", "--workload", "900:8", "--min-duration-s", "20")
    assert summary["basis"] == "predicted"
    assert "workload changed" in summary["notes"][0]
    assert engine("aggregated")["max_batch_size"] != 77


def test_writing_again_removes_what_no_longer_applies(deploy):
    deploy()
    summary = deploy("--layout", "8A", "--target", "compose")
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == summary["files"]


def test_a_layout_that_met_no_bounds_gets_no_rate(deploy):
    deploy()
    summary = deploy("--layout", "7P+1D")
    assert summary["qps"] is None and "at no rate" in summary["notes"][0]
    assert not Path("out/user.conf").exists()


def test_a_file_that_we_did_not_write_is_left_alone(deploy):
    Path("out").mkdir()
    Path("out/Dockerfile").write_text("mine")
    assert "Dockerfile exists" in deploy()
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]


def test_a_relative_python_is_found_from_the_launchers_folder(deploy, tmp_path):
    deploy("--worker-python", f"{AWKWARD}/python")
    [line] = [x for x in Path("out/launch.sh").read_text().splitlines() if "worker_python=" in x]
    printed = subprocess.check_output(["bash", "-c", f'{line}; printf %s "$worker_python"'])
    assert printed.decode() == f"{tmp_path}/{AWKWARD}/python"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--from", "."], "results.json"),
        ([AWKWARD], "with --from"),
        (["--layout", "8A", "--layout", "3P+5D"], "choose one"),
        (["--layout", "9A"], "needs 9 devices"),
        (["--qps", "nan"], "--qps"),
        (["--image", "a:b:c"], "--image"),
        (["--host", "0.0.0.0:80"], "--host"),
        (["--host", ""], "--host"),
        (["--storage-class", "nfs"], "only for --target kubernetes"),
        (["--target", "kubernetes", "--weights-claim", "My Claim"], "--weights-claim"),
        (["--target", "kubernetes", "--worker-resource", "rdma"], "rdma/ib=1"),
        (["--target", "kubernetes", "--worker-resource", "nvidia.com/gpu=2"], "the layout"),
        (["--target", "kubernetes"], "3P+5D needs RDMA"),
        (["--target", "kubernetes", "--link", "network"], "needs RDMA"),
        (["--target", "kubernetes", "--worker-resource", "a.io/default-lib=1"], "needs RDMA"),
        (["--target", "kubernetes", "--layout", "1P+1A"], "needs RDMA"),
        (["--target", "kubernetes", "--layout", "1Atp16"], "needs RDMA"),
        (["--target", "kubernetes", "--device", "gb200"], "needs RDMA"),
        (["--target", "kubernetes", *RDMA, "--link", "pcie"], "only cross the network"),
        (["--checkpoint", "y" * 300], "not a folder"),
        (["--replicas", "1000"], "8000 workers"),
        (["--port", "0"], "--port"),
        (["--checkpoint", "my models/llama"], "not a folder, nor a hub id"),
        (["--checkpoint", AWKWARD], "has no config.json"),
        (["--backend", "embedded"], "nvfp4"),
        (["--nats", "nats://me:secret@127.0.0.1:4222"], "NATS_AUTH_PASSWORD"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(deploy, flags, message):
    assert message in deploy(*flags)
    assert not Path("out").exists()


@pytest.mark.parametrize("scenario", ["server", "interactive", "offline"])
def test_each_example_is_the_reference_machine(scenario):
    spec = read_spec(EXAMPLES / f"llama2-70b-{scenario}.toml")
    assert (spec.scenario, spec.devices, spec.resolved_backend) == (scenario, 8, "trtllm")


def deployed(capsys, folder, *flags):
    assert main(["deploy", *flags, "--out", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_without_from_the_rate_and_the_settings_are_those_of_plan(tmp_path, capsys):
    flags = ["--model", "llama3.1-8b", "--device", "h200", "--layout", "2A"]
    assert main(["plan", *flags, "--out", str(tmp_path / "plan"), "--json"]) == 0
    capsys.readouterr()
    [row] = read_results(tmp_path / "plan").layouts
    summary = deployed(capsys, tmp_path / "out", *flags, "--target", "shell")
    assert row.valid and (summary["qps"], summary["basis"]) == (row.qps, "predicted")
    assert read_json(tmp_path / "out/deployment.json", Deployment).groups == row.groups


@pytest.mark.parametrize(
    ("flags", "interval", "count"),
    [
        ((), 1, 1),
        (("--replicas", "4"), 2, 1),
        (("--replicas", "40"), 4, 6),
        (("--replicas", "4", "--stream-interval", "1"), 1, 2),
        (("--replicas", "4", "--routers", "3", "--frontends", "3"), 1, 3),
    ],
)
def test_enough_routers_start_for_chunks_half_a_second_apart(deploy, flags, interval, count):
    """A full step takes 110 ms, and a replica streams 2,560 tokens a second."""
    sweep = read_results(Path(AWKWARD))
    groups = planned(deployment_of("8A", engine={"max_num_tokens": 4500})).groups
    groups = with_generating(groups, admission=PlannedLoad(qps=10))
    row = msgspec.structs.replace(sweep.layouts[0], layout="8A", groups=groups)
    write_json(Path(AWKWARD) / "results.json", msgspec.structs.replace(sweep, layouts=(row,)))
    deploy("--layout", "8A", *flags)
    network = read_json(Path("out/deployment.json"), Deployment).network
    assert engine("aggregated")["stream_interval"] == interval
    assert (network.frontends, network.routers) == (count, count)


def test_replicas_multiply_the_rate_and_keep_the_settings(deploy):
    summary = deploy("--replicas", "2", "--served-model-name", "chat")
    assert (summary["qps"], summary["replicas"], summary["basis"]) == (203, 2, "measured")
    assert any("16 GPUs in one machine" in note for note in summary["notes"])
    assert engine("decode")["max_batch_size"] == 77
    script = Path("out/launch.sh").read_text()
    assert script.count("--served-model-name chat ") == 16 and "start decode-9 " in script


@pytest.mark.parametrize("target", ["shell", "compose", "kubernetes"])
def test_an_unchanged_spec_writes_the_same_bytes_and_touches_no_file(deploy, target):
    def state():
        return {path: (path.read_bytes(), path.stat().st_ino) for path in Path("out").iterdir()}

    chosen = ["--target", target, "--layout", "8A" if target == "kubernetes" else "3P+5D"]
    deploy(*chosen)
    before = state()
    flags = ["--from", AWKWARD, *chosen, "--out", "out"]
    command = [sys.executable, "-c", "from harness.cli.main import main; main()", "deploy", *flags]
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(EXAMPLES.parent)}
    assert b"Wrote" in subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)
    assert state() == before


@pytest.mark.parametrize("target", ["shell", "compose"])
def test_a_worker_that_spans_machines_needs_kubernetes(tmp_path, target):
    with pytest.raises(BadInput, match=r"1Ddep16 spans several.*--target kubernetes"):
        written(deployment_of("1Ptep8+1Ddep16", device="h200"), target, tmp_path)
    assert not any(tmp_path.iterdir())


SMALL = ["--model", "llama3.1-8b", "--workload", "900:8", "--min-duration-s", "20"]


def test_an_untuned_row_is_tuned_before_it_is_deployed(tmp_path, capsys):
    flags = [*SMALL, "--device", "h200", "--layout", "1A", "--out", str(tmp_path / "plan")]
    assert main(["plan", *flags]) == 0
    plan = read_results(tmp_path / "plan")
    [row] = plan.layouts
    guess = msgspec.structs.replace(row, tuned=False, qps=1e6, groups=deployment_of("1A").groups)
    write_json(tmp_path / "plan" / "results.json", msgspec.structs.replace(plan, layouts=(guess,)))
    capsys.readouterr()
    flags = ["--from", str(tmp_path / "plan"), "--target", "shell"]
    assert deployed(capsys, tmp_path / "out", *flags)["qps"] == row.qps
    assert read_json(tmp_path / "out/deployment.json", Deployment).groups == row.groups


def test_a_split_on_kubernetes_has_the_networks_figures_wherever_it_comes_from(tmp_path, capsys):
    flags = [*SMALL, "--device", "h200", "--layout", "1P+1D"]
    rows = {}
    for link in ("nvlink", "network"):
        assert main(["plan", *flags, "--link", link, "--out", str(tmp_path / link)]) == 0
        [rows[link]] = read_results(tmp_path / link).layouts
    assert rows["nvlink"].groups != rows["network"].groups
    # A sweep's workers share a machine, whatever its spec says.
    on_one_machine = msgspec.structs.replace(rows["nvlink"], basis="measured", qps=1e6)
    sweep = msgspec.structs.replace(read_results(tmp_path / "network"), layouts=(on_one_machine,))
    write_json(tmp_path / "sweep" / "results.json", sweep)
    capsys.readouterr()
    for source in (flags, *(["--from", str(tmp_path / name)] for name in (*rows, "sweep"))):
        summary = deployed(capsys, tmp_path / "out", *source, "--target", "kubernetes", *RDMA)
        assert (summary["qps"], summary["basis"]) == (rows["network"].qps, "predicted")
        stored = read_json(tmp_path / "out/deployment.json", Deployment)
        assert stored.groups == rows["network"].groups


def test_a_fleet_is_deployed_as_it_was_sized(tmp_path, capsys):
    offers = ["--offer", "h100:2.5", "--offer", "h200:30", "--qps", "200", "--spare", "1"]
    offers += ["--link", "network"]
    assert main(["size", *SMALL, *offers, "--out", str(tmp_path / "size"), "--json"]) == 0
    fleets = {each["device"]: each for each in json.loads(capsys.readouterr().out)["offers"]}
    for device, choice in (("h100", []), ("h200", ["--device", "h200"])):
        flags = ["--from", str(tmp_path / "size"), "--target", "kubernetes", *RDMA, *choice]
        summary = deployed(capsys, tmp_path / device, *flags)
        assert summary["layout"] == fleets[device]["layout"] and summary["qps"] > 200
        assert not any("afresh" in note for note in summary["notes"])
        graph = next(yaml.safe_load_all((tmp_path / device / "kubernetes.yaml").read_text()))
        gpus = sum(
            each["replicas"] * int(main_of(each)["resources"]["limits"].get("nvidia.com/gpu", 0))
            for each in graph["spec"]["components"]
        )
        assert gpus == fleets[device]["devices"]


def test_a_fleet_that_the_network_makes_too_small_is_refused(tmp_path, capsys):
    """This model's KV is large, so its hand-offs take much of a short TTFT."""
    flags = ["--model", "llama3.1-8b", "--weights", "bf16", "--workload", "8000:50"]
    flags += ["--ttft-ms", "700", "--tpot-ms", "30", "--layout", "1P+1D", "--hold-first-token"]
    assert main(["size", *flags, "--offer", "h200:3", "--qps", "40", "--out", str(tmp_path)]) == 0
    sized = read_results(tmp_path).spec.replicas
    capsys.readouterr()
    source = ["--from", str(tmp_path), "--target"]
    assert deployed(capsys, tmp_path / "out", *source, "shell")["replicas"] == sized
    for changed in (["kubernetes", *RDMA], ["shell", "--ttft-ms", "550"]):
        assert main(["deploy", *source, *changed, "--out", str(tmp_path / "out")]) == 2
        refusal = capsys.readouterr().err
        assert "sized for 40 requests/s" in refusal
        assert ("--link network" in refusal) == ("kubernetes" in changed)
        assert deployed(capsys, tmp_path / "out", *source, *changed, "--replicas", "3")["qps"]
    assert deployed(capsys, tmp_path / "out", *source, "shell", "--ttft-ms", "900")["qps"] > 40


def main_of(component):
    return component["podTemplate"]["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("model", "device", "layout", "backend"),
    [
        ("DeepSeek-R1-0528", "gb200", "1Pdep8+1Ddep16", "trtllm"),
        ("Llama-3.3-70B-Instruct", "h200", "1Ptp2+1Dtp4", "sglang"),
        ("Mixtral-8x7B-v0.1", "h100", "1Atep4", "vllm"),
        ("Qwen3-235B-A22B", "h200", "1Adep16", "sglang"),
        ("Qwen3-30B-A3B", "h200", "1P+1A", "vllm"),
        ("Qwen3-VL-30B-A3B-Instruct", "h200", "1A", "vllm"),
        ("gpt-oss-120b", "b200", "1P+1Dtep2", "trtllm"),
    ],
)
def test_a_published_config_deploys(tmp_path, capsys, test_data, model, device, layout, backend):
    flags = ["--model", str(test_data / "serving/configs" / model), "--checkpoint", "owner/name"]
    flags += ["--device", device, "--layout", layout, "--backend", backend, *SMALL[2:]]
    flags += ["--speculation", "mtp3"] if model.startswith("DeepSeek") else []
    flags += ["--target", "kubernetes", *RDMA]
    assert deployed(capsys, tmp_path, *flags)["basis"] == "predicted"
    assert f"dynamo.{backend}" in (tmp_path / "kubernetes.yaml").read_text()


@pytest.mark.parametrize(
    ("changes", "qps"),
    [
        ({"confirmed": LoadPoint(valid=True, qps=91.0, tokens_per_s=1)}, 91.0),
        ({"confirmed": LoadPoint(valid=False, qps=81.0, tokens_per_s=1)}, None),
        ({"concurrency": 64}, None),
    ],
)
def test_only_a_rate_that_held_in_an_open_loop_is_written(deploy, changes, qps):
    sweep = read_results(Path(AWKWARD))
    row = msgspec.structs.replace(sweep.layouts[0], **changes)
    write_json(Path(AWKWARD) / "results.json", msgspec.structs.replace(sweep, layouts=(row,)))
    assert deploy()["qps"] == qps


def test_a_checkpoint_of_another_precision_has_the_layout_planned_afresh(tmp_path, capsys):
    config = msgspec.to_builtins(PRESETS["llama3.1-8b"].config)
    config = {key: value for key, value in config.items() if value is not None}
    fp8 = {"quantization_config": {"quant_method": "fp8"}}
    for name, added in (("planned", {}), ("same", {}), ("fp8", fp8)):
        write_json(tmp_path / name / "config.json", config | added)
    flags = ["--model", str(tmp_path / "planned"), *SMALL[2:], "--device", "h200", "--layout", "1A"]
    assert main(["plan", *flags, "--out", str(tmp_path / "plan")]) == 0
    capsys.readouterr()

    def rate(checkpoint):
        flags = ["--from", str(tmp_path / "plan"), "--checkpoint", str(tmp_path / checkpoint)]
        return deployed(capsys, tmp_path / "out", *flags, "--target", "shell")["qps"]

    assert read_results(tmp_path / "plan").layouts[0].qps == rate("same") < rate("fp8")
