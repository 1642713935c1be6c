"""What a cluster's owner adds to the pods: by flags, and in pod-fields.yaml."""

import msgspec
import pytest
import yaml

from harness.cli.main import main
from tests.deploy.targets.operator_types import Graph
from tests.deploy.targets.test_kubernetes import environment_of

FIELDS = """\
all:
  metadata:
    labels: {team: search, splitserve/instance: another}
  spec:
    priorityClassName: low
workers:
  spec:
    priorityClassName: high
    affinity: null
    containers:
      - name: main
        env: [{name: NCCL_DEBUG, value: INFO}, {name: SPT_NOENV, value: "0"}]
      - {name: sidecar, image: busybox}
decode:
  metadata:
    annotations: {k8s.v1.cni.cncf.io/networks: rdma}
"""


@pytest.fixture
def deploy(tmp_path, capsys):
    """The components by name, or the refusal. A model with no plan needs no simulation."""
    (tmp_path / "config.json").write_text(
        '{"model_type": "unknown", "max_position_embeddings": 99}'
    )

    def run(*flags):
        given = ["--model", str(tmp_path), "--device", "h200", "--layout", "1P+1D"]
        given += ["--worker-resource", "rdma/ib=1", "--target", "kubernetes"]
        if main(["deploy", *given, "--out", str(tmp_path), *flags]):
            return capsys.readouterr().err
        graph = next(yaml.safe_load_all((tmp_path / "kubernetes.yaml").read_text()))
        return {each.name: each for each in msgspec.convert(graph, Graph).spec.components}

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ones_own_fields_are_merged_each_time_that_the_folder_is_written(
    deploy, tmp_path, encoding
):
    plain = deploy()
    (tmp_path / "pod-fields.yaml").write_text(FIELDS, encoding, newline="\r\n")
    deploy()
    pods = deploy("--replicas", "2")
    priorities = {name: each.pod["priorityClassName"] for name, each in pods.items()}
    assert priorities == {"frontend": "low", "router": "low", "prefill": "high", "decode": "high"}
    for name, each in pods.items():
        ours, metadata = plain[name].pod_template["metadata"], each.pod_template["metadata"]
        assert metadata["labels"] == ours["labels"] | {"team": "search"}
        assert ("annotations" in metadata) == (name == "decode")
    decode, before = pods["decode"], plain["decode"]
    assert "affinity" in before.pod and "affinity" not in decode.pod
    assert [each["name"] for each in decode.pod["containers"]] == ["main", "sidecar"]
    changed = {"NCCL_DEBUG": "INFO", "SPT_NOENV": "0"}
    assert environment_of(decode.main) == environment_of(before.main) | changed
    assert decode.main | {"env": []} == before.main | {"env": []}


BOMB = "all:\n  spec:\n    a0: &a0 [x, x]\n" + "".join(
    f"    a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50)
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("worker: {spec: {}}", "'worker'"),
        ("all: {nodeSelector: {}}", "nodeSelector"),
        ("all: {metadata: {labels: {a: 1}}}", "Expected `str`"),
        ("all: {}\nall: {}", "line 2 gives all again"),
        ("all:\n\tspec: {}", "line 2"),
        ("all: {}\n---\nrouter: {}", "single document"),
        ("all: &a {spec: {a: *a}}", "recursion"),
        (BOMB, "limit of 10,000 values"),
        ("#" * 70_000, "limit of 65,536 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_fields_that_cannot_be_read_are_refused_with_the_cause(deploy, tmp_path, text, cause):
    (tmp_path / "pod-fields.yaml").write_text(text)
    assert cause in deploy()
    assert not (tmp_path / "kubernetes.yaml").exists()


def test_every_pod_has_the_pull_secrets_and_workers_the_tolerations(deploy):
    flags = ["--toleration", "example.com/team=search:NoSchedule", "--toleration", "spot"]
    pods = deploy(*flags, "--image-pull-secret", "ngc", "--image-pull-secret", "ours")
    for each in pods.values():
        assert each.pod["imagePullSecrets"] == [{"name": "ngc"}, {"name": "ours"}]
    assert "tolerations" not in pods["router"].pod
    assert pods["prefill"].pod["tolerations"][1:] == [
        {"key": "example.com/team", "value": "search", "effect": "NoSchedule", "operator": "Equal"},
        {"key": "spot", "operator": "Exists"},
    ]
    assert "like team=search:NoSchedule" in deploy("--toleration", "spot:Never")
