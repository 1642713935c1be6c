"""How long a request that yields no tokens is tried again. Pure."""

# A request that kills its workers must not kill them all.
_MAX_FAILED_RUNS = 7
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 0.8


class Retries:
    """Discovery lists a dead worker for seconds, so calls that none took are limited by time."""

    def __init__(self, deadline_s: float) -> None:
        self._deadline_s = deadline_s
        self._num_failed_runs = 0
        self._pause_s = 0.0

    def pause_s(self, now_s: float, *, has_run: bool) -> float | None:
        """Count a failure, and return the wait before the next attempt. None means give up."""
        self._num_failed_runs += has_run
        if self._num_failed_runs >= _MAX_FAILED_RUNS or (not has_run and now_s > self._deadline_s):
            return None
        pause_s = self._pause_s
        self._pause_s = min(max(2 * pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        return pause_s
