"""Notice hand-offs that take far longer than planned, as when KV falls back to TCP. Pure."""

from collections import deque
from statistics import median

from router.workers.pool_speed import PoolSpeed
from splitserve.policy.books import WorkerLoad
from splitserve.policy.forecast import held_tokens

_WINDOW = 32  # hand-offs
_FAR_SLOWER = 4.0
_CALLS_MS = 25.0  # for the calls around a transfer
_WAKE_UPS = 24  # of threads in those calls, each as late on a busy host as the router's own
_NEARLY_FULL = 0.9


class TransferWatch:
    """The router sees the time from calling decode to its first chunk, which includes steps."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float]] = deque(maxlen=_WINDOW)

    def observe(
        self, speed: PoolSpeed, load: WorkerLoad, prompt: int, waited_ms: float, lag_ms: float = 0.0
    ) -> None:
        """`load` is the decode worker's. On a full one, a hand-off waits for other reasons."""
        facts, batch = speed.facts, load.in_flight * speed.num_instances
        held = held_tokens(load) / max(load.in_flight, 1)
        fullness = batch * max(1 / facts.max_batch_size, held / facts.kv_tokens)
        if load.queued_tokens or fullness > _NEARLY_FULL:
            return
        step_ms = speed.slowdown * speed.step_ms(batch, held)
        num_steps = 3 if speed.scheduling.overlaps_steps else 1
        transfer_ms = waited_ms - num_steps * step_ms - _CALLS_MS - _WAKE_UPS * lag_ms
        self._recent.append((transfer_ms, speed.costs.transfer_ms(prompt)))

    def warning(self) -> str | None:
        """A slow link delays every long prompt, where a busy host lets some through."""
        if len(self._recent) < _WINDOW:
            return None
        slow = sorted(self._recent, key=lambda pair: pair[1])[_WINDOW // 2 :]
        if any(took_ms <= _FAR_SLOWER * planned_ms for took_ms, planned_ms in slow):
            return None
        took_ms, planned_ms = (median(times) for times in zip(*slow, strict=True))
        return (
            f"KV transfers take at least {took_ms:,.0f} ms where the plan has {planned_ms:,.1f} "
            "ms, so the planned rate may not hold. `splitserve doctor` times the link"
        )
