"""After a 429, refuse its tenant's similar requests for 50 ms without tokenizing them. Pure.

A refusal by the router costs tokenizing and a round trip, on cores that admitted requests need.
"""

# Short beside any TTFT bound, so that the admitted queue cannot run dry meanwhile.
HOLD_OFF_S = 0.05
# A request this much smaller than the refused one may fit where that did not.
_SMALLER = 0.8


class HoldOff:
    def __init__(self) -> None:
        self.num_refused = 0
        self._until_s = self._room_at_s = float("-inf")
        self._least_bytes = 0.0
        self._tenant = self._message = ""

    def begin(
        self, now_s: float, asked_at_s: float, tenant: str, body_bytes: int, message: str
    ) -> None:
        if asked_at_s < self._room_at_s:  # the refusal may be out of date already
            return
        self._until_s = now_s + HOLD_OFF_S
        self._least_bytes = _SMALLER * body_bytes
        self._tenant, self._message = tenant, message

    def end(self, now_s: float) -> None:
        """An answer has ended, which may have made room."""
        self._until_s, self._room_at_s = float("-inf"), now_s

    def refusal(self, now_s: float, tenant: str, body_bytes: int) -> str | None:
        """The reason to refuse a request of this size without asking the router."""
        if now_s >= self._until_s or tenant != self._tenant or body_bytes < self._least_bytes:
            return None
        self.num_refused += 1
        return self._message
