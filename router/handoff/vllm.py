"""`dynamo.vllm`: decode takes only the KV, and samples the whole answer itself.

Prefill's token is another sample, drawn with end-of-sequence forbidden (`PrefillWorkerHandler` in
Dynamo's `vllm/handlers.py`). Sending it to the client would splice two answers.
"""

from router.handoff.contract import Handoff


class VllmHandoff(Handoff):
    keeps_first_token = False
