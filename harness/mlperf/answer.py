"""One streamed answer, and what its chunks show: how many tokens came, and when. Pure."""

import msgspec

# Chunks that follow each other faster than this were sent together: no engine's step is so short.
BURST_GAP_S = 0.00025
_LONGEST_WORD_BYTES = 24


class Chunk(msgspec.Struct, gc=False):
    """An event that has token ids or text."""

    at_s: float
    num_ids: int
    num_bytes: int
    text: str  # left out beside ids, unless the answer keeps its content
    is_doubtful: bool  # blank, or in a field that we do not know: perhaps only a keep-alive


class Answer(msgspec.Struct, gc=False):
    """Filled in as the stream arrives. Its counts and times are final after `finish`."""

    heard_s: float  # when the last token came, or else when the request was sent
    max_tokens: int = 1  # the request's
    keeps_content: bool = False
    first_token_s: float | None = None
    chunks: list[Chunk] = []
    token_ids: list[int] = []
    num_ids: int = 0
    num_bytes: int = 0
    num_empty_events: int = 0  # after the first token; each may stand for a token without text
    num_keep_alives: int = 0  # that were taken for the first tokens until the answer ended
    has_only_content: bool = True
    finish_reason: str | None = None
    # What `usage` says, or 0.
    num_usage_tokens: int = 0
    num_reasoning_tokens: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int | None = None

    @property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self.chunks)

    @property
    def is_counted(self) -> bool:
        return bool(self.num_ids or self.num_usage_tokens)

    @property
    def num_tokens(self) -> int:
        """The ids; else `usage`, as far as the stream bears it out; else the chunks."""
        if self._has_ids:
            return self.num_ids
        usage, num_chunks = self.num_usage_tokens, len(self.chunks)
        reached_limit = self.finish_reason == "length"
        if usage > self.max_tokens:  # it is wrong, or the server ignores the limit
            claimed = max(min(num_chunks, usage), self.max_tokens if reached_limit else 0)
        elif usage <= 1 or (reached_limit and usage < num_chunks):  # absent, or recounted
            claimed = min(num_chunks, self.max_tokens)
        else:
            claimed = usage
        return min(claimed, self.num_possible_tokens)

    @property
    def num_possible_tokens(self) -> int:
        """The most that the stream can have held. A token with text has at least one byte."""
        return self.num_bytes + self.num_ids + self.num_empty_events + self._num_hidden + 1

    @property
    def num_first_tokens(self) -> int:
        """How many tokens had been generated when the first one arrived: 1, unless held back."""
        chunks, total = self.chunks, self.num_tokens
        if not chunks:
            return total
        start_s, count = chunks[0].at_s, len(chunks)
        while chunks[count - 1].at_s - start_s > BURST_GAP_S * (count - 1):
            count -= 1
        if self._has_ids:
            return sum(chunk.num_ids for chunk in chunks[:count])
        # Tokens differ in length, so the share of the text counts only where it is clearly more.
        share = sum(chunk.num_bytes for chunk in chunks[:count]) / max(self.num_bytes, 1)
        by_text = round(share * (total - self._num_hidden))
        first = chunks[0]
        is_a_word = len(first.text.split()) <= 1 and first.num_bytes <= _LONGEST_WORD_BYTES
        is_more = by_text >= count + 2 and not (count == 1 and is_a_word)
        num_first = self._num_hidden + (by_text if is_more else count)
        return max(1, min(num_first, total - (len(chunks) - count)))

    def finish(self) -> None:
        """Drop the opening chunks that turn out to be no tokens."""
        self.num_keep_alives = self._count_keep_alives()
        if self.num_keep_alives:
            self.num_bytes -= sum(each.num_bytes for each in self.chunks[: self.num_keep_alives])
            del self.chunks[: self.num_keep_alives]
            self.first_token_s = self.chunks[0].at_s

    def _count_keep_alives(self) -> int:
        chunks = self.chunks
        last = len(chunks) - 1
        num_doubtful = next((n for n, each in enumerate(chunks) if not each.is_doubtful), last)
        if num_doubtful <= 0 or self._has_ids:
            return max(num_doubtful, 0)
        counted = self.num_usage_tokens if self.num_usage_tokens > 1 else self.max_tokens
        # Unless the limit ended it, the count includes an end-of-text token, which has no chunk.
        surplus = len(chunks) - min(counted - (self.finish_reason != "length"), self.max_tokens)
        if surplus >= 0:
            return min(surplus, num_doubtful)
        # There are tokens to spare, so the count cannot tell. A label repeats, and text does not.
        first = chunks[0].text
        num_alike = next((n for n, each in enumerate(chunks) if each.text != first), 0)
        return num_doubtful if first.strip() and num_alike == num_doubtful else 0

    @property
    def _has_ids(self) -> bool:
        return 0 < self.num_ids <= self.max_tokens  # some servers repeat all ids in each chunk

    @property
    def _num_hidden(self) -> int:
        """Reasoning that is counted and never sent. It comes before the first chunk."""
        return self.num_reasoning_tokens if self.has_only_content else 0
