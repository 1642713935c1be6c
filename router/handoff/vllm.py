"""`dynamo.vllm`: decode takes only the KV, and samples the whole answer itself.

Prefill's token is another sample, drawn with end-of-sequence forbidden (`PrefillWorkerHandler` in
Dynamo's `vllm/handlers.py`). Sending it to the client would splice two answers.
"""

from router.handoff.contract import Handoff
from splitserve.config.worker_shape import WorkerShape


class VllmHandoff(Handoff):
    def instances_per_worker(self, shape: WorkerShape) -> int:
        """Dynamo's operator starts attention-dp so that each machine takes its own requests."""
        return shape.num_machines if shape.attention_dp > 1 else 1
