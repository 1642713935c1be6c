"""What a client has been sent so far, and the request that would produce the rest."""

import time

from splitserve.errors import CannotMove
from splitserve.runtime.dynamo_adapter import Body, Send
from splitserve.runtime.messages import StageTimes
from splitserve.runtime.requests import (
    BYPASS,
    is_set,
    public_name,
    token_chunk,
    token_view,
    with_tokens,
)
from splitserve.runtime.usage import cached_tokens_in, completion_usage

# Only the router may say where a request is prefilled, and each call gets an id of its own.
_ROUTERS_KEYS = frozenset(
    {"prefill_result", "bootstrap_info", "splitserve", "request_id", "tenant", "priority"}
)


class Answer:
    def __init__(self, body: Body, max_tokens: int, send: Send) -> None:
        self._body = {key: value for key, value in body.items() if key not in _ROUTERS_KEYS}
        self._body["annotations"] = [a for a in body.get("annotations") or () if a != BYPASS]
        self.max_tokens = max_tokens
        self._send = send
        self._tokens: list[int] = []
        self._num_answered_before: int = body.get("num_answered", 0)  # through a router that died
        self.num_prompt_tokens = len(token_view(body["token_ids"]))
        self.is_finished = False
        self.is_abandoned = False  # by the client
        self._arrived_at = self._first_at = self._last_at = time.monotonic()
        self._worker_times: dict[str, float] = {}
        self._prefilled_at = self._handed_off_at = 0.0
        self._prefill_cached: int | None = None  # by the worker that computed the prompt
        self.num_cached: int | None = None  # as the client was told

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def num_left(self) -> int:
        return self.max_tokens - len(self._tokens)

    @property
    def num_context(self) -> int:
        return self.num_prompt_tokens + len(self._tokens)

    @property
    def last_token(self) -> int:
        return self._tokens[-1]

    @property
    def ttft_ms(self) -> float:
        """Before the first token, the wait so far."""
        return ((self._first_at if self._tokens else time.monotonic()) - self._arrived_at) * 1000

    @property
    def tpot_ms(self) -> float | None:
        gaps = len(self._tokens) - 1
        return (self._last_at - self._first_at) * 1000 / gaps if gaps > 0 else None

    def stages(self) -> StageTimes | None:
        """None with NVIDIA's workers, which do not say when a prompt left their queue."""
        if "prefill_ms" not in self._worker_times:
            return None
        queue_ms, prefill_ms = self._worker_times["queue_ms"], self._worker_times["prefill_ms"]
        prefilled_ms = (self._prefilled_at - self._arrived_at) * 1000
        decoding_from = self._handed_off_at or self._prefilled_at
        return StageTimes(
            route_ms=max(prefilled_ms - queue_ms - prefill_ms, 0),
            queue_ms=queue_ms,
            prefill_ms=prefill_ms,
            handoff_ms=(decoding_from - self._prefilled_at) * 1000,
            decode_ms=max(self._last_at - decoding_from, 0) * 1000,
        )

    def check_movable(self, unmovable_options: tuple[str, ...], cause: object) -> None:
        if not (self._tokens or self._num_answered_before):
            return
        options = self._body.get("sampling_options") or {}
        if names := [name for name in unmovable_options if is_set(name, options.get(name))]:
            raise CannotMove(
                f"{cause}, and another worker could not go on exactly with "
                f"{public_name(names[0])}: send the request again"
            )

    def remaining_request(self) -> Body:
        """The request for the rest of the answer: what has been sent joins the prompt."""
        stops = (self._body.get("stop_conditions") or {}) | {"max_tokens": self.num_left}
        if least := stops.get("min_tokens"):
            stops["min_tokens"] = max(least - len(self._tokens), 0)
        return self._body | {
            "token_ids": with_tokens(self._body["token_ids"], self._tokens),
            "stop_conditions": stops,
            "num_answered": self._num_answered_before + len(self._tokens),
        }

    def note_prefill(self, chunk: Body) -> None:
        """The prompt has been computed. Stages are timed on the way to the first token only."""
        if not self._tokens:
            self._prefilled_at = time.monotonic()
            self._worker_times = chunk.get("engine_data") or {}
            self._prefill_cached = cached_tokens_in(chunk)

    def note_handoff(self) -> None:
        """Decode has the KV."""
        if len(self._tokens) <= 1:
            self._handed_off_at = time.monotonic()

    def relay(self, chunk: Body, finish_reason: str | None, skip: int = 0) -> int:
        """Send the chunk's tokens after the first `skip`, and return how many those were.

        Of a worker's own usage only the cached tokens are kept: after a move it counts wrongly.
        """
        token_ids = (chunk.get("token_ids") or [])[skip : skip + self.num_left]
        if token_ids:
            self._last_at = time.monotonic()
            if not self._tokens:
                self._first_at = self._last_at
            self._tokens += token_ids
        if finish_reason is None and not self.num_left:
            finish_reason = "length"
        if not token_ids and finish_reason is None:
            return 0
        outgoing = token_chunk(token_ids, finish_reason)
        if self.num_cached is None:
            self._add_usage(chunk, outgoing)
        if "log_probs" in chunk:
            for key in chunk.keys() & {"log_probs", "top_logprobs"}:
                outgoing[key] = chunk[key] and chunk[key][skip : skip + len(token_ids)]
            if not self._body["output_options"]["logprobs"]:  # TensorRT-LLM gives one all the same
                outgoing["top_logprobs"] = [[] for _ in token_ids]
        if finish_reason is not None:
            self.is_finished = True
            if (reason := chunk.get("stop_reason")) is not None:
                outgoing["stop_reason"] = reason
            if stages := self.stages():
                outgoing["engine_data"] = stages.as_dict()
        if not self.is_abandoned:
            self._send(outgoing)
        return len(token_ids)

    def _add_usage(self, chunk: Body, outgoing: Body) -> None:
        """As early as it is known, since the frontend cuts the stream at a stop string."""
        found = cached_tokens_in(chunk) if self._prefill_cached is None else self._prefill_cached
        if found is not None:
            num_prompt = self.num_prompt_tokens - self._num_answered_before
            self.num_cached = min(found, num_prompt)
            outgoing["completion_usage"] = completion_usage(num_prompt, self.num_cached)
