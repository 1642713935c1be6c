"""Time one worker's steps from the streams that the router relays, whatever the engine. Pure.

Each timer sets the time that passed beside the work that came out, and tells its `PoolSpeed`.
"""

from router.workers.pool_speed import PoolSpeed

_WINDOW_S = 0.5
# The way to an idle worker and back, which a busy one hides behind its queue.
_ROUND_TRIP_MS = 15.0
_ROUND_TRIP_WAKE_UPS = 6  # of threads, each as late on a busy host as the router's own


class PrefillTimer:
    """A prefill worker is busy from one answer to the next, while it has prompts."""

    def __init__(self) -> None:
        self._started_s = self._low_ms = self._high_ms = 0.0
        self._was_idle = True
        self._num_prompts = self._num_tokens = 0  # of this router's calls

    def add(self, now_s: float, prompt: int) -> None:
        if not self._num_prompts:
            self._started_s, self._low_ms, self._high_ms, self._was_idle = now_s, 0.0, 0.0, True
        self._num_prompts += 1
        self._num_tokens += prompt

    def remove(self, prompt: int) -> None:
        self._num_prompts -= 1
        self._num_tokens -= prompt

    def finish(
        self,
        speed: PoolSpeed,
        now_s: float,
        prompt: int,
        queued: int,
        lag_ms: float,
        cached: int = 0,
        on_host: int = 0,
    ) -> None:
        """A prompt is done. `queued` are all routers' tokens there, and still include it."""
        queued = max(queued, self._num_tokens)
        low_ms, high_ms = planned = speed.prompt_ms(prompt, queued - prompt, 0, 0, cached)
        speed.note_prompt(planned)
        high_ms += on_host * speed.costs.host_token_ms  # it may have stood idle for the load
        if queued - prompt < speed.facts.max_num_tokens:  # it may have waited for work
            high_ms += _ROUND_TRIP_WAKE_UPS * lag_ms
        scale = speed.num_instances * queued / self._num_tokens  # for prompts that we do not see
        self._low_ms += low_ms * scale
        self._high_ms += high_ms * scale
        if self._num_prompts > 1 and now_s - self._started_s < _WINDOW_S:
            return
        self._high_ms += self._was_idle * (_ROUND_TRIP_MS + speed.costs.ingress_ms(prompt))
        speed.observe((now_s - self._started_s) * 1000, self._low_ms, self._high_ms)
        self._started_s, self._low_ms, self._high_ms, self._was_idle = now_s, 0.0, 0.0, False


class DecodeTimer:
    """Follows one stream at a time, whose tokens count the steps that all the others share."""

    def __init__(self) -> None:
        self.batch = 0  # the streams that are getting tokens
        self.context = 0  # the tokens that they hold
        self.followed: object = None
        self._changed_s = 0.0
        self._restart(0.0)

    @property
    def held_per_stream(self) -> float:
        return self.context / max(self.batch, 1)

    def join(
        self,
        speed: PoolSpeed,
        now_s: float,
        held: int,
        prompt: int,
        num_queued: int,
        cached: int = 0,
    ) -> None:
        """A stream has its first token. `prompt` is what this worker computed for it."""
        low_ms = high_ms = speed.costs.request_ms
        if prompt:
            planned = speed.prompt_ms(prompt, num_queued, self.batch, self.held_per_stream, cached)
            speed.note_prompt(planned)
            low_ms, high_ms = planned
        self._low_ms += low_ms
        self._high_ms += high_ms
        self._change_batch(now_s, 1, held)

    def leave(self, stream: object, now_s: float, held: int) -> None:
        self._change_batch(now_s, -1, -held)
        if self.followed is stream:
            self.followed = None

    def follow(self, stream: object, now_s: float, *, is_mid_step: bool) -> None:
        self.followed = stream
        self._restart(now_s)
        self._spare_steps = int(is_mid_step)

    def advance(
        self, speed: PoolSpeed, now_s: float, num_tokens: int, scale: float, *, is_last: bool
    ) -> None:
        """The followed stream has more tokens. `scale` is the worker's load over ours on it."""
        self._num_tokens += num_tokens
        passed_s = now_s - self._started_s
        if not passed_s or (passed_s < _WINDOW_S and not is_last):
            return
        self._change_batch(now_s, 0, 0)
        # The worker is half a chunk ahead of what it has sent.
        held = (self._held_at_start + self.held_per_stream + speed.stream_interval) / 2
        step_ms = speed.step_ms(scale * self._batch_seconds / passed_s, held)
        decode_ms = step_ms * self._num_tokens / speed.facts.tokens_per_step
        speed.observe(
            passed_s * 1000,
            decode_ms + scale * self._low_ms,
            decode_ms + scale * self._high_ms + self._spare_steps * step_ms,
        )
        self._restart(now_s)

    def _restart(self, now_s: float) -> None:
        self._started_s = self._changed_s = now_s
        self._held_at_start = self.held_per_stream
        self._num_tokens = self._spare_steps = 0
        self._batch_seconds = 0.0
        self._low_ms = self._high_ms = 0.0  # what the streams that joined have added

    def _change_batch(self, now_s: float, num_streams: int, num_tokens: int) -> None:
        self._batch_seconds += self.batch * (now_s - self._changed_s)
        self._changed_s = now_s
        self.batch += num_streams
        self.context += num_tokens
