"""The part of Dynamo's operator's API that a deployment may use.

The names and limits are those of ai-dynamo/dynamo, deploy/operator/api/v1beta1:
dynamographdeployment_types.go (commit 0fddc01b), dynamocomponentdeployment_types.go (006b6e10)
and common.go. An unknown field is refused, so look one up there before adding it. What it embeds
of Kubernetes's API stays a dictionary, for Kubernetes's own schemas to check.
"""

from typing import Annotated, Any, Literal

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


class Multinode(Strict):
    node_count: Annotated[int, Meta(ge=2)]


class Component(Strict):
    name: ComponentName
    type: Literal["frontend", "worker", "prefill", "decode"]
    replicas: Annotated[int, Meta(ge=0)]
    pod_template: dict[str, Any]
    runtime_version_override: Version | None = None
    shared_memory_size: Annotated[str, Meta(pattern=r"^\d+[KMGT]i$")] | None = None
    multinode: Multinode | None = None

    @property
    def pod(self):
        return self.pod_template["spec"]

    @property
    def main(self):
        [main] = [each for each in self.pod["containers"] if each["name"] == "main"]
        return main


class GraphSpec(Strict):
    components: Annotated[list[Component], Meta(max_length=25)]
    env: list[dict[Literal["name", "value"], str]] = []
    backend_framework: Literal["sglang", "vllm", "trtllm"] | None = None


class Graph(Strict):
    api_version: Literal["nvidia.com/v1beta1"]
    kind: Literal["DynamoGraphDeployment"]
    metadata: Metadata
    spec: GraphSpec
