"""Our own workers: Dynamo's contract, plus a lease on the KV that the router can give back."""

import uuid

from router.handoff.contract import Handoff
from splitserve.runtime.dynamo_adapter import Body
from splitserve.runtime.messages import Release
from splitserve.runtime.requests import OPTIONS_WITHOUT_LOGITS


class LeasedHandoff(Handoff):
    unmovable_options = ()  # `num_answered` tells the next worker where the answer begins
    has_heartbeat = True
    is_deterministic = True
    needs_decode_call = False

    def prefill_request(self, body: Body, prefill_id: int) -> Body:
        """The router names the lease, so it can release one whose grant it never saw."""
        lease_id = uuid.uuid4().hex if body["stop_conditions"]["max_tokens"] > 1 else None
        return super().prefill_request(body, prefill_id) | {"splitserve": {"lease_id": lease_id}}

    def release(self, prefill_request: Body, failed_decode_id: int | None) -> Release | None:
        lease_id = prefill_request["splitserve"]["lease_id"]
        return Release(lease_id, failed_decode_id) if lease_id else None


class EmulatedHandoff(LeasedHandoff):
    options = OPTIONS_WITHOUT_LOGITS
