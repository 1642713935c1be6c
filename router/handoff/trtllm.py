"""`dynamo.trtllm`: decode takes prefill's token along with the KV, and repeats it."""

from router.handoff.contract import Handoff


class TrtllmHandoff(Handoff):
    def can_split(self, max_tokens: int) -> bool:
        """A one-token answer would end at prefill, which would keep KV that nobody fetches."""
        return max_tokens > 1
