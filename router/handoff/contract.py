"""What differs between engines when one request is split over two workers.

The defaults are Dynamo's own contract. Prefill is asked for one token and answers with
`disaggregated_params`. Decode then gets the original request with those as its `prefill_result`.
A `Handoff` only builds requests and states facts; `router/request_flow.py` makes the calls.
"""

from typing import ClassVar

from splitserve.config.engines import EngineFacts
from splitserve.config.worker_shape import WorkerShape
from splitserve.errors import Unavailable
from splitserve.runtime.dynamo_adapter import Body, Unreachable
from splitserve.runtime.messages import Release
from splitserve.runtime.requests import ALL_OPTIONS, BYPASS


class Handoff:
    # The request options that the engine obeys. Any other is refused.
    options: ClassVar[tuple[str, ...]] = ALL_OPTIONS
    # Options that the engine applies to an answer's own tokens. A worker that got half an answer
    # as its prompt would apply them wrongly, so such an answer cannot move.
    unmovable_options: ClassVar[tuple[str, ...]] = (
        "guided_decoding",
        "presence_penalty",
        "frequency_penalty",
    )
    # Workers send their status twice a second, and time each request's stages.
    has_heartbeat: ClassVar[bool] = False
    # Sampling depends only on seed and position, so every worker computes the same tokens.
    is_deterministic: ClassVar[bool] = False
    # Prefill waits for decode, so decode is called while prefill's stream is still open.
    is_concurrent: ClassVar[bool] = False
    # Prefill frees its KV only when decode fetches it, so decode is called even after a hang-up.
    needs_decode_call: ClassVar[bool] = True

    def __init__(self, facts: EngineFacts) -> None:
        self.keeps_first_token = facts.keeps_first_token
        self.decode_can_prefill = facts.decode_can_prefill

    def instances_per_worker(self, shape: WorkerShape) -> int:
        """How many entries in discovery one worker is. Each has its share of the batch and KV."""
        return 1

    def can_split(self, max_tokens: int) -> bool:
        """Whether a request for so many tokens may go to a prefill worker."""
        return True

    def local_request(self, body: Body) -> Body:
        """For a worker that is to compute both the prompt and the answer."""
        return body | {"annotations": [*body["annotations"], BYPASS]}

    def prefill_request(self, body: Body, prefill_id: int) -> Body:
        stops = body["stop_conditions"] | {"max_tokens": 1}
        if stops.get("min_tokens"):
            stops["min_tokens"] = 1
        return body | {"stop_conditions": stops}

    def decode_request(self, body: Body, disaggregated_params: object) -> Body:
        return body | {"prefill_result": {"disaggregated_params": disaggregated_params}}

    def fetch_request(self, decode_request: Body) -> Body:
        """Stands in for a request that decode has refused, only so that the KV is fetched."""
        stops = {"max_tokens": min(decode_request["stop_conditions"]["max_tokens"], 2)}
        # `nvext` has the salt under which decode caches the KV.
        nvext = (decode_request.get("extra_args") or {}).get("nvext")
        extra_args = {"nvext": nvext} if nvext else None
        options: Body = {"sampling_options": {}, "output_options": {}, "extra_args": extra_args}
        return decode_request | options | {"stop_conditions": stops}

    def never_ran(self, error: Unavailable) -> bool:
        """Whether the request failed before an engine saw it."""
        return isinstance(error, Unreachable)

    def release(self, prefill_request: Body, failed_decode_id: int | None) -> Release | None:
        """The message that frees the KV of an unfinished hand-off, if the engine takes one."""
        return None
