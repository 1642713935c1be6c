"""`dynamo.sglang`: both workers are called at once, and meet in a numbered room.

Prefill answers immediately with its address, and computes only once decode has joined the room.
Every token comes from decode. Cancelling either call frees that side's KV.
"""

import itertools
import secrets
from collections import defaultdict
from collections.abc import Iterator

from router.handoff.contract import Handoff
from splitserve.config.engines import EngineFacts
from splitserve.errors import BadInput, Unavailable
from splitserve.runtime.dynamo_adapter import Body


class SglangHandoff(Handoff):
    unmovable_options = (*Handoff.unmovable_options, "repetition_penalty")
    is_concurrent = True
    needs_decode_call = False

    def __init__(self, facts: EngineFacts) -> None:
        super().__init__(facts)
        # Random starts keep apart the rooms of different workers and routers.
        self._rooms: dict[int, Iterator[int]] = defaultdict(
            lambda: itertools.count(secrets.randbits(62))
        )

    def local_request(self, body: Body) -> Body:
        """Even an aggregated worker refuses Dynamo's marker for local prefill."""
        _check_seed(body)
        return body

    def prefill_request(self, body: Body, prefill_id: int) -> Body:
        """Under attention-dp on N GPUs, the prompt runs on rank `room % N`.

        Decode looks for it there, so no rank may be named. Consecutive rooms take ranks in turn.
        """
        _check_seed(body)
        room = {"bootstrap_room": next(self._rooms[prefill_id])}
        return super().prefill_request(body, prefill_id) | {"bootstrap_info": room}

    def decode_request(self, body: Body, disaggregated_params: object) -> Body:
        return body | {"bootstrap_info": disaggregated_params}

    def never_ran(self, error: Unavailable) -> bool:
        """In a resplit, decode workers can be up while no prefill worker is."""
        return super().never_ran(error) or "bootstrap_info is required" in str(error)


def _check_seed(body: Body) -> None:
    """SGLang reads one only in its deterministic mode, which gives all other requests seed 42."""
    options = body.get("sampling_options") or {}
    if options.get("seed") is not None and options.get("temperature") != 0:
        raise BadInput("seed is not supported with SGLang, unless the temperature is 0")
