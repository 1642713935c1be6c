from splitserve.config.deployment import Deployment
from splitserve.engine.load import reads_weights
from splitserve.runtime.child import Service, run_child


def _make_worker(deployment: Deployment) -> Service:
    from prefill.worker import PrefillWorker  # Dynamo reads its settings on import

    return PrefillWorker(deployment)


run_child(_make_worker, needs_weights=reads_weights)
