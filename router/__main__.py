from splitserve.child import Service, run_child
from splitserve.deployment import Deployment


def _make_router(deployment: Deployment) -> Service:
    from router.component import Router  # Dynamo reads its settings on import

    return Router(deployment)


run_child(_make_router, needs_weights=False)
