"""The part of Dynamo's operator's API, and of Kubernetes's, that a deployment may use.

The names and limits are those of ai-dynamo/dynamo, deploy/operator/api/v1beta1:
dynamographdeployment_types.go (commit 0fddc01b) and dynamocomponentdeployment_types.go
(006b6e10). An unknown field is refused, so look one up there before adding it.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

Label = Annotated[str, Meta(max_length=63, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
ComponentName = Annotated[
    str, Meta(max_length=63, pattern=r"^[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?$")
]
Version = Annotated[str, Meta(pattern=r"^(0|[1-9]\d{0,3})(\.(0|[1-9]\d{0,3})){2}$")]


class Strict(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    pass


class Metadata(Strict):
    name: Label | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class SecretReference(Strict):
    name: Label
    key: str | None = None
    optional: bool = False


class EnvVar(Strict):
    name: str
    value: str | None = None
    value_from: dict[Literal["secretKeyRef"], SecretReference] = {}


class Probe(Strict):
    exec: dict[Literal["command"], list[str]] = {}
    tcp_socket: dict[Literal["port"], int] = {}
    timeout_seconds: int = 1
    failure_threshold: int = 3


class VolumeMount(Strict):
    name: Label
    mount_path: str
    read_only: bool = False


class Volume(Strict):
    name: Label
    config_map: dict[Literal["name"], Label] = {}
    host_path: dict[Literal["path", "type"], str] = {}


class Container(Strict):
    name: Label
    image: str
    command: list[str]
    args: list[str]
    working_dir: str = ""
    env: list[EnvVar] = []
    env_from: list[dict[Literal["secretRef"], SecretReference]] = []
    resources: dict[Literal["limits", "requests"], dict[str, str]] = {}
    volume_mounts: list[VolumeMount] = []
    startup_probe: Probe | None = None
    liveness_probe: Probe | None = None
    readiness_probe: Probe | None = None


class PodSpec(Strict):
    containers: list[Container]
    volumes: list[Volume] = []


class PodTemplate(Strict):
    spec: PodSpec
    metadata: Metadata | None = None


class Component(Strict):
    name: ComponentName
    type: Literal["frontend", "worker", "prefill", "decode"]
    replicas: Annotated[int, Meta(ge=0)]
    pod_template: PodTemplate
    runtime_version_override: Version | None = None

    @property
    def main(self):
        [main] = [each for each in self.pod_template.spec.containers if each.name == "main"]
        return main


class GraphSpec(Strict):
    components: Annotated[list[Component], Meta(max_length=25)]
    env: list[EnvVar] = []
    backend_framework: Literal["sglang", "vllm", "trtllm"] | None = None


class Graph(Strict):
    api_version: Literal["nvidia.com/v1beta1"]
    kind: Literal["DynamoGraphDeployment"]
    metadata: Metadata
    spec: GraphSpec
