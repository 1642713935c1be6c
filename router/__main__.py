from splitserve.config.deployment import Deployment
from splitserve.runtime.child import Service, run_child


def _make_router(deployment: Deployment) -> Service:
    from router.service import Router  # Dynamo reads its settings on import

    return Router(deployment)


run_child(_make_router)
