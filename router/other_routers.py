"""Whether this router may serve beside the others of its deployment."""

import contextlib

from router.metrics import RouterMetrics
from splitserve.config.deployment import Deployment
from splitserve.errors import BadInput, Unavailable
from splitserve.runtime.dynamo_adapter import EndpointClient
from splitserve.runtime.messages import StatusQuery


async def check_other_routers(routers: EndpointClient, own_id: int, deployment: Deployment) -> None:
    """Refuse a checkpoint path unlike theirs, since Dynamo would silently send us nothing.

    Of two routers that start together, the one with the lower id stays.
    """
    call_s = deployment.deadlines.call_s
    for other_id in set(routers.ids()) - {own_id}:
        with contextlib.suppress(Unavailable):  # discovery lists a dead router for a while
            other = await routers.ask(other_id, StatusQuery(), RouterMetrics, call_s)
            if other.checkpoint != deployment.checkpoint and (other.is_open or other_id < own_id):
                raise BadInput(
                    f"every router needs the checkpoint at the same path: this one has it at "
                    f"{deployment.checkpoint}, and another at {other.checkpoint}"
                )
