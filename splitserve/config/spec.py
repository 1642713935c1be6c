"""What a user asks for. Each key is a TOML key and a flag; `None` leaves the choice to us."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Device = Literal[
    "cpu", "rtx-pro-6000", "h100", "h200", "b200", "b300", "gb200", "gb300", "l40s", "a100"
]
BackendName = Literal["trtllm", "vllm", "sglang", "embedded", "emulated"]
Weights = Literal["nvfp4", "mxfp4", "int4", "fp8", "mxfp8", "bf16", "int8"]
KvDtype = Literal["fp8", "bf16"]
DraftMethod = Literal["mtp", "eagle"]
Scenario = Literal["server", "interactive", "offline"]
RouterKind = Literal["splitserve", "dynamo"]
StockMode = Literal["round-robin", "least-loaded", "load-aware", "kv", "kv-conditional"]
Link = Literal["pcie", "nvlink", "network"]
RequestPlane = Literal["tcp", "nats"]

Count = Annotated[int, Meta(ge=1, le=2**24)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Fraction = Annotated[float, Meta(gt=0, lt=1)]
MAX_FRONT_COUNT = 64
FrontCount = Annotated[int, Meta(ge=1, le=MAX_FRONT_COUNT)]
Port = Annotated[int, Meta(ge=0, le=65535)]


def _doc(description: str) -> Meta:
    return Meta(description=description)


class PoolSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[prefill]` and `[decode]` tables, which override the spec's keys for one pool."""

    max_batch_size: Count | None = None
    max_num_tokens: Count | None = None
    kv_blocks: Count | None = None
    engine: dict[str, Any] = {}


class Spec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: Literal[1] = 1

    # The model and the machine.
    model: Annotated[str, _doc("llama2-70b, llama3.1-8b, a hub id or a folder")] = DEFAULT_MODEL
    checkpoint: Annotated[str | None, _doc("where the weights are: hub id or folder")] = None
    weights: Annotated[Weights | None, _doc("precision of the weights")] = None
    kv_dtype: Annotated[KvDtype | None, _doc("precision of the KV cache")] = None
    device: Annotated[Device, _doc("kind of device")] = "cpu"
    devices: Annotated[Count | None, _doc("how many devices; a CPU device is one core")] = None
    gpus: Annotated[dict[Device, Count], _doc("GPUs of several kinds, and how many of each")] = {}
    link: Annotated[Link | None, _doc("what carries the KV between workers")] = None
    price: Annotated[Positive | None, _doc("price of one device for one hour")] = None
    calibration: Annotated[str | None, _doc("a file written by `splitserve calibrate`")] = None

    # The traffic and its bounds.
    workload: Annotated[str | None, _doc("sample, openorca, cnndm, 4000:500 or a file")] = None
    columns: Annotated[tuple[str, ...], _doc("name a workload's column: prompt=question")] = ()
    shared_prefix: Annotated[
        Annotated[int, Meta(ge=0, le=2**24)], _doc("first tokens that all made-up prompts share")
    ] = 0
    max_output_tokens: Annotated[Count | None, _doc("longest answer")] = None
    ignore_eos: Annotated[bool, _doc("make every answer run to its longest")] = False
    scenario: Annotated[Scenario, _doc("MLPerf scenario")] = "server"
    concurrency: Annotated[
        Count | None, _doc("closed loop: requests in flight over the whole deployment")
    ] = None
    sessions: Annotated[
        Count | None, _doc("sessions open at once, for a workload whose turns wait for answers")
    ] = None
    ttft_ms: Annotated[Positive | None, _doc("bound on the time to the first token")] = None
    tpot_ms: Annotated[Positive | None, _doc("bound on the time per output token")] = None
    percentile: Annotated[
        Annotated[float, Meta(ge=50, le=99.9)], _doc("percentile that must meet the bounds")
    ] = 99.0
    min_duration_s: Annotated[Positive | None, _doc("shortest trial, in seconds")] = None
    min_queries: Annotated[Count | None, _doc("fewest queries in a trial")] = None
    budget: Annotated[
        str | Positive | None, _doc("longest a sweep or search may take: 90s, 20m or 3h")
    ] = None
    precision: Annotated[
        Fraction, _doc("a rate search ends when a valid and an invalid rate are this close")
    ] = 0.05
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**32 - 1)], _doc("seed of made-up prompts and arrivals")
    ] = 0

    # The deployment.
    layouts: Annotated[tuple[str, ...], _doc("a layout such as 8A, 3P+5D or 2P+3Dtp2")] = ()
    oversubscribe: Annotated[bool, _doc("let workers share devices")] = False
    backend: Annotated[BackendName | None, _doc("embedded on a CPU and trtllm on GPUs")] = None
    router: Annotated[RouterKind, _doc("our router, or Dynamo's stock routing")] = "splitserve"
    stock_mode: Annotated[StockMode, _doc("how Dynamo's stock routing chooses")] = "round-robin"
    stock_settings: Annotated[
        tuple[str, ...], _doc("a setting of the stock KV router: prefill_load_scale=2")
    ] = ()
    max_queued: Annotated[
        Count | None, _doc("requests that may wait for each decode worker before a 429")
    ] = None
    worker_python: Annotated[str | None, _doc("the Python that has the engine")] = None
    hold_first_token: Annotated[
        bool | None, _doc("send the first token only when decode has the KV")
    ] = None
    replicas: Annotated[
        Annotated[int, Meta(ge=1, le=1024)], _doc("copies of the layout behind one endpoint")
    ] = 1
    served_model_name: Annotated[
        Annotated[str, Meta(min_length=1, max_length=256)] | None,
        _doc("the model's name in requests"),
    ] = None
    tool_call_parser: Annotated[
        str | None, _doc("Dynamo's parser of tool calls, or none; chosen from the model")
    ] = None
    reasoning_parser: Annotated[
        str | None, _doc("Dynamo's parser of reasoning, or none; chosen from the model")
    ] = None

    # The engines.
    max_batch_size: Annotated[Count | None, _doc("most requests in a step")] = None
    max_num_tokens: Annotated[Count | None, _doc("most tokens in a step")] = None
    max_seq_len: Annotated[Count | None, _doc("longest prompt plus answer")] = None
    block_size: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None, _doc("tokens in a KV block")
    ] = None
    kv_blocks: Annotated[Count | None, _doc("KV blocks in a worker")] = None
    kv_fraction: Annotated[Fraction | None, _doc("share of free GPU memory for the KV")] = None
    prefix_caching: Annotated[
        bool | None, _doc("reuse the KV of prompts' shared beginnings (off in MLPerf runs)")
    ] = None
    host_cache_gb: Annotated[
        Annotated[float, Meta(gt=0, le=2**16)] | None,
        _doc("host memory that keeps evicted KV, for each GPU"),
    ] = None
    stream_interval: Annotated[Count | None, _doc("tokens in a streamed chunk")] = None
    speculation: Annotated[
        Annotated[str, Meta(pattern=r"^(mtp|eagle)[1-8]\Z")] | None,
        _doc("N drafts a step, from 1 to 8: mtpN by the model's own layer, eagleN by EAGLE-3"),
    ] = None
    draft_model: Annotated[str | None, _doc("the EAGLE-3 draft model: hub id or folder")] = None
    acceptance: Annotated[Fraction | None, _doc("chance that each further draft is kept")] = None
    engine: Annotated[dict[str, Any], _doc("a further setting of the engine: a.b=value")] = {}
    prefill: PoolSpec = PoolSpec()
    decode: PoolSpec = PoolSpec()

    # The network.
    host: Annotated[str, _doc("address of the endpoint")] = "127.0.0.1"
    port: Annotated[Port, _doc("port of the endpoint; 0 takes a free one")] = 8000
    no_auth: Annotated[bool, _doc("start beyond loopback even if no API key is set")] = False
    share_cache_between_users: Annotated[
        bool, _doc("let the end users of one API key share cached prefixes")
    ] = False
    frontends: Annotated[FrontCount, _doc("frontend processes, if more than the plan needs")] = 1
    routers: Annotated[FrontCount, _doc("router processes, if more than the plan needs")] = 1
    etcd: Annotated[str | None, _doc("etcd's URL, for several machines")] = None
    nats: Annotated[str | None, _doc("NATS's URL, for several machines")] = None
    request_plane: Annotated[RequestPlane, _doc("what carries requests to workers")] = "tcp"
    advertise: Annotated[str | None, _doc("this machine's address, as the others see it")] = None
    namespace: Annotated[
        Annotated[str, Meta(pattern=r"^[a-z][a-z0-9-]{0,39}$")],
        _doc("name that keeps deployments apart in one etcd"),
    ] = "splitserve"

    @property
    def num_drafts(self) -> int:
        return int(self.speculation[-1]) if self.speculation else 0

    @property
    def draft_method(self) -> DraftMethod:
        return "eagle" if (self.speculation or "").startswith("eagle") else "mtp"

    @property
    def resolved_backend(self) -> BackendName:
        return self.backend or ("embedded" if self.device == "cpu" else "trtllm")

    @property
    def kinds(self) -> tuple[Device, ...]:
        """Of its devices, `device` first."""
        return tuple(dict.fromkeys((self.device, *self.gpus)))

    @property
    def has_bounds(self) -> bool:
        """Whether the user asked for any, beyond the defaults."""
        return bool(self.ttft_ms or self.tpot_ms or self.scenario == "interactive")
